from optimum_gaudi_ext.simulator.counts import read_counts

__all__ = ["metric_global"]


class _GraphCompilation:
    def stats(self) -> list[tuple[str, int]]:
        return [("TotalNumber", read_counts().distinct_graphs), ("TotalTime", 0), ("AvgTime", 0)]


def metric_global(name: str) -> _GraphCompilation | None:
    return _GraphCompilation() if name == "graph_compilation" else None
