"""The peak of the CPU's tensors, from a trace of torch's profiler."""

import json
from pathlib import Path


def peak_bytes(profile, name, until):
    """Up to the last call of the operator `until`. `name` is a file for the trace.

    The profiler's own total keeps each block that another thread frees, as gloo's do. So a block
    also counts as freed once its place is used again.
    """
    profile.export_chrome_trace(name)
    events = json.loads(Path(name).read_text())["traceEvents"]
    end = max(event["ts"] for event in events if event.get("name") == until)
    changes = [event for event in events if event["name"] == "[memory]" and event["ts"] < end]
    alive, peak = {}, 0
    for change in sorted(changes, key=lambda event: event["ts"]):
        start, size = change["args"]["Addr"], change["args"]["Bytes"]
        alive = {at: n for at, n in alive.items() if at + n <= start or start + abs(size) <= at}
        if size > 0:
            alive[start] = size
        peak = max(peak, sum(alive.values()))
    return peak
