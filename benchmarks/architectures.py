"""Trains every causal-LM architecture that builds from a tiny config on the simulator.

Lazy mode is compared with the stock Trainer on the CPU, and compile mode with eager mode. Writes
two sections of docs/performance.md.
"""

import argparse
import collections
import contextlib
import copy
import functools
import gc
import io
import multiprocessing
import re
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

from report import ROOT, publish, table

from optimum_gaudi_ext import simulator
from optimum_gaudi_ext.simulator import events, operators

STEPS, WARM_UP = 6, 3
TOLERANCES = {"fp32": 1e-4, "bf16": 1e-2}
COMPILED_TOLERANCE = 2e-3


class Listener:
    """Notes the first place of each kind of trouble within a training step."""

    def __init__(self):
        self.step, self.found = None, {}

    def device_event(self, kind, name):
        if self.step is None:
            return
        if kind in ("host_read", "dynamic_shape"):
            self.found.setdefault("Reads from the device", self._place())
        elif kind == "new_graph" and self.step >= WARM_UP:
            self.found.setdefault("Late graphs", "")
        elif kind == "new_operator" and operators.falls_back_to_the_cpu(name, "lazy"):
            self.found.setdefault("On the CPU", f"`{name.removeprefix('aten::')}`")

    def _place(self):
        for frame in reversed(traceback.extract_stack()):
            if re.search("/(transformers|optimum_gaudi_ext/modeling)/", frame.filename):
                place = re.sub(r"^modeling_\w+\.", "", f"{Path(frame.filename).stem}.{frame.name}")
                return f"`{frame.line}` in `{place}`"
        return "the backward pass"

    def torch_loaded(self, *_):
        pass

    cuda_looked_up = cuda_tensor_wanted = torch_loaded


events.listen(listener := Listener())
simulator.activate()
sys.path.append(str(ROOT))

from optimum_gaudi_ext import GaudiTrainer, GaudiTrainingArguments  # noqa: E402  # isort: skip
import torch  # noqa: E402
import transformers  # noqa: E402
from torch._dynamo.utils import counters, graph_break_reasons  # noqa: E402
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES  # noqa: E402

from tests.support.architectures import build  # noqa: E402


def records():
    tokens = torch.randint(3, 100, (2 * STEPS, 16), generator=torch.Generator().manual_seed(0))
    masks = torch.arange(16) < torch.tensor([[16], [11]] * STEPS)
    return [
        {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
        for ids, mask in zip(tokens, masks, strict=True)
    ]


class InSteps(transformers.TrainerCallback):
    def __init__(self):
        self.graphs = []

    def on_step_begin(self, args, state, *_, **__):
        listener.step = state.global_step

    def on_step_end(self, *_, **__):
        listener.step = None
        self.graphs.append(simulator.read_counts().compiled_graphs)


def trained(trainer_class, args, model):
    trainer = trainer_class(
        copy.deepcopy(model), args, train_dataset=records(), callbacks=[InSteps()]
    )
    counters.clear()  # The check of kernels is over.
    trainer.train()
    return trainer


def losses(trainer):
    return torch.tensor([log["loss"] for log in trainer.state.log_history[:STEPS]])


def give_up(*_):
    raise TimeoutError


def examine(mode, name):
    torch.set_num_threads(1)
    resource.setrlimit(resource.RLIMIT_DATA, (10 * 2**30,) * 2)
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(900)
    warnings.simplefilter("ignore")
    silence = io.StringIO()
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(silence),
        contextlib.redirect_stderr(silence),
    ):
        flags = {"output_dir": folder, "max_steps": STEPS, "per_device_train_batch_size": 2}
        flags |= {"optim": "sgd", "learning_rate": 0.05, "logging_steps": 1, "save_strategy": "no"}
        flags |= {"logging_nan_inf_filter": False, "log_level": "critical"}
        # First, to load the SDK in time.
        GaudiTrainingArguments(**flags, use_lazy_mode=mode == "lazy")
        transformers.logging.set_verbosity(50)
        for fill_unset in (False, True):  # Some defaults leave a size unset that the model needs.
            try:
                model = (build if mode == "lazy" else shallowest)(name, fill_unset)
                expected = losses(ORACLES[mode](model, flags))
                assert expected.isfinite().all()
                break
            except Exception as error:
                if fill_unset:
                    return name, {"Unbuilt": one_line(error)}
        return name, (in_lazy_mode if mode == "lazy" else compiled)(model, flags, expected)


def shallowest(name, fill_unset):
    """With fewer layers, if they are of all the same kinds. Compiling takes seconds for each."""

    def kinds(model):
        named = getattr(model.config.get_text_config(), "layer_types", None) or ()
        return {type(module) for module in model.modules()}, set(named)

    deep = build(name, fill_unset)
    one_of_each = sorted(kinds(deep)[1])
    for given in ({}, {"layer_types": (2 * one_of_each)[:2]}):
        with contextlib.suppress(Exception):
            model = build(name, fill_unset, num_hidden_layers=2, **given)
            model(**transformers.default_data_collator(records()[:2]))
            if kinds(model) == kinds(deep):
                return model
    return deep


def on_the_cpu(model, flags):
    args = transformers.TrainingArguments(**flags, use_cpu=True)
    return trained(transformers.Trainer, args, model)


def in_eager_mode(model, flags):
    return trained(GaudiTrainer, GaudiTrainingArguments(**flags, bf16=True), model)


ORACLES = {"compile": in_eager_mode, "lazy": on_the_cpu}


def in_lazy_mode(model, flags, expected):
    for dtype, tolerance in TOLERANCES.items():
        try:
            args = GaudiTrainingArguments(**flags, bf16=dtype == "bf16")
            found = losses(trained(GaudiTrainer, args, model))
        except Exception as error:
            return {f"Fails in {dtype}": one_line(error)}
        if not torch.allclose(found, expected, rtol=tolerance, atol=tolerance):
            return {f"Another loss in {dtype}": f"by {(found - expected).abs().max():.0e}"}
    return listener.found


def compiled(model, flags, expected):
    torch.compiler.reset()
    try:
        args = GaudiTrainingArguments(**flags, bf16=True, torch_compile=True)
        found = losses(trainer := trained(GaudiTrainer, args, model))
    except Exception as error:
        return {"Fails": one_line(error)}
    if trainer.gaudi_plan.mode != "compile":
        return {"Goes on in eager mode": dict(trainer.gaudi_plan.reasons)["mode"][:200]}
    if not torch.allclose(found, expected, rtol=COMPILED_TOLERANCE, atol=COMPILED_TOLERANCE):
        return {"Another loss": f"by {(found - expected).abs().max():.0e}"}
    if causes := [*counters["graph_break"], *counters["unimplemented"]]:
        return {"Breaks": f"{causes[0].splitlines()[0]}{place_of_the_first_break()}"}
    graphs = trainer.pop_callback(InSteps).graphs
    return {"Late graphs": ""} if graphs[-1] > graphs[0] else {}


def place_of_the_first_break():
    frames = (frame for found in graph_break_reasons[:1] for frame in reversed(found.user_stack))
    frame = next((frame for frame in frames if "/torch/" not in frame.filename), None)
    return f", at `{frame.line}` in `{frame.name}`" if frame else ""


def one_line(error):
    return " ".join(f"{type(error).__name__}: {error}".split())[:150]


def summary(mode, results):
    unbuilt = [name for name, found in results if "Unbuilt" in found]
    covered = [(name, found) for name, found in results if name not in unbuilt]
    clean = sum(not found for _, found in covered)
    groups = collections.defaultdict(list)
    for name, found in covered:
        for title, detail in found.items():
            groups[f"{title}: {detail}".removesuffix(": ").replace("|", r"\|")].append(name)
    findings = [[why, ", ".join(groups[why])] for why in sorted(groups)]
    if mode == "lazy":
        where, right = "on the CPU", sum(all(" in " not in t for t in f) for _, f in covered)
        claim = (
            f"{right} train with the CPU's loss, and {clean} ({clean / len(covered):.1%}) with no "
            "host read, no late graph and no CPU operator"
        )
    else:
        where = "in eager mode"
        claim = (
            f"{clean} ({clean / len(covered):.1%}) compile with no break and no late graph, and "
            "give eager mode's loss"
        )
    return (
        f"Of the {len(results)} architectures of Transformers {transformers.__version__}, "
        f"{len(covered)} build from a tiny config and train {where}. On the simulator, "
        f"**{claim}.**\n\n{table(['Finding', 'Architectures'], findings)}\n\nNot measured, as the "
        f"shrunken config does not build or train {where}: {', '.join(unbuilt)}."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these, and write nothing")
    parser.add_argument("--mode", choices=ORACLES, help="only this one")
    options = parser.parse_args()
    names = options.names or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    gc.freeze()  # Or each collection walks all that was imported.
    for mode in [options.mode] if options.mode else ORACLES:
        # A process that compiles takes seconds to warm up. One in lazy mode remembers its graphs.
        tasks = 25 if mode == "compile" else 1
        with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=tasks) as pool:
            results = []
            for result in pool.imap_unordered(functools.partial(examine, mode), names):
                print(mode, *result, flush=True)
                results.append(result)
        if not options.names:
            publish(f"architectures-{mode}", summary(mode, sorted(results)))
