"""Trains every causal-LM architecture that builds from a tiny config on the simulator.

Each is compared with the stock Trainer on the CPU. Writes a section of docs/performance.md.
"""

import argparse
import collections
import contextlib
import copy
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
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES  # noqa: E402

from tests.support.architectures import build  # noqa: E402


def rows():
    tokens = torch.randint(3, 100, (2 * STEPS, 16), generator=torch.Generator().manual_seed(0))
    masks = torch.arange(16) < torch.tensor([[16], [11]] * STEPS)
    return [
        {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
        for ids, mask in zip(tokens, masks, strict=True)
    ]


class InSteps(transformers.TrainerCallback):
    def on_step_begin(self, args, state, *_, **__):
        listener.step = state.global_step

    def on_step_end(self, *_, **__):
        listener.step = None


def losses(trainer_class, args, model):
    trainer = trainer_class(copy.deepcopy(model), args, train_dataset=rows(), callbacks=[InSteps()])
    trainer.train()
    return torch.tensor([log["loss"] for log in trainer.state.log_history[:STEPS]])


def give_up(*_):
    raise TimeoutError


def examine(name):
    torch.set_num_threads(1)
    resource.setrlimit(resource.RLIMIT_DATA, (10 * 2**30,) * 2)
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(300)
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
        GaudiTrainingArguments(**flags, use_lazy_mode=True)  # First, to load the SDK in time.
        transformers.logging.set_verbosity(50)
        for fill_unset in (False, True):  # Some defaults leave a size unset that the model needs.
            try:
                model = build(name, fill_unset)
                on_cpu = transformers.TrainingArguments(**flags, use_cpu=True)
                expected = losses(transformers.Trainer, on_cpu, model)
                assert expected.isfinite().all()
                break
            except Exception as error:
                if fill_unset:
                    return name, {"Unbuilt": one_line(error)}
        for dtype, tolerance in TOLERANCES.items():
            try:
                args = GaudiTrainingArguments(**flags, bf16=dtype == "bf16")
                found = losses(GaudiTrainer, args, model)
            except Exception as error:
                return name, {f"Fails in {dtype}": one_line(error)}
            if not torch.allclose(found, expected, rtol=tolerance, atol=tolerance):
                return name, {
                    f"Another loss in {dtype}": f"by {(found - expected).abs().max():.0e}"
                }
        return name, listener.found


def one_line(error):
    return " ".join(f"{type(error).__name__}: {error}".split())[:150]


def summary(results):
    unbuilt = [name for name, found in results if "Unbuilt" in found]
    covered = [(name, found) for name, found in results if name not in unbuilt]
    wrong = [name for name, found in covered if any(" in " in title for title in found)]
    clean = sum(not found for _, found in covered)
    groups = collections.defaultdict(list)
    for name, found in covered:
        for title, detail in found.items():
            groups[f"{title}: {detail}".removesuffix(": ").replace("|", r"\|")].append(name)
    findings = [[why, ", ".join(groups[why])] for why in sorted(groups)]
    return (
        f"Of the {len(results)} architectures of Transformers {transformers.__version__}, "
        f"{len(covered)} build from a tiny config and train on the CPU. On the simulator, "
        f"**{len(covered) - len(wrong)} train with the CPU's loss, and {clean} "
        f"({clean / len(covered):.1%}) with no host read, no late graph and no CPU operator.**\n\n"
        f"{table(['Finding', 'Architectures'], findings)}\n\nNot measured, as the shrunken config "
        f"does not build or train on the CPU: {', '.join(unbuilt)}."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these, and write nothing")
    names = parser.parse_args().names
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
        results = []
        for result in pool.imap(examine, names or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)):
            print(*result, flush=True)
            results.append(result)
    if not names:
        publish("architectures", summary(results))
