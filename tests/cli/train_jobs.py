"""A small `gaudi-ext train` job, for the tests of that command."""

import contextlib
import io
import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from optimum_gaudi_ext import GaudiTrainer, simulator
from optimum_gaudi_ext.checkpoints import manifest
from optimum_gaudi_ext.cli.main import main
from optimum_gaudi_ext.finetune.output import result
from optimum_gaudi_ext.simulator import events
from tests.support import tiny

EAGER = ["--torch_compile", "False"]  # Compiling takes seconds.
TEXT = "".join(f"the {n:03} fox {n:03} dog. " for n in range(120))[: 160 * 15]  # No piece repeats.


def small_model(**settings):
    model = tiny.model(vocabulary=257, **settings)
    del model.transformer.h[1:]
    model.config.n_layer = 1
    return model


def small_job():
    Path("data.txt").write_text(TEXT)
    small_model().save_pretrained("tiny")
    tiny.byte_tokenizer().save_pretrained("tiny")
    flags = "train --model tiny --max_length 16 --learning_rate 1e-2 --max_steps 10"
    return [*flags.split(), "--sample_length", "0", "--data", "data.txt"]


def trained(job):
    """The trainer, as it is when the model is saved."""
    kept, usual = [], result.save
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(result, "save", lambda *given: (kept.append(given[0]), usual(*given)))
        assert main(job) == 0
    return kept[0]


def one_step(output, flags=""):
    """On the model in `base`, with tokens that the smallest vocabulary has."""
    records = (json.dumps({"text": f"{7**n % 10**9}-ABCDEFGHIJ"}) + "\n" for n in range(5, 13))
    Path("data.jsonl").write_text("".join(records))
    job = "--model base --data data.jsonl --max_length 24 --max_steps 1 --learning_rate 1e-2"
    quiet = "--sample_length 0 --save_strategy no --report_to none --disable_tqdm True"
    return ["train", *f"{job} {quiet} --output_dir {output} {flags}".split()]


def stored_tensors(folder):
    return {n: t for file in Path(folder).glob("*.safetensors") for n, t in load_file(file).items()}


def losses(output):
    return [float(loss) for loss in re.findall(r"Held-out loss \w+: ([\d.]+)", output)]


def interrupt(job, after_step, run=main):
    def training_step(self, *positional, **keywords):
        if self.state.global_step == after_step:
            raise KeyboardInterrupt
        return usual(self, *positional, **keywords)

    usual = GaudiTrainer.training_step
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GaudiTrainer, "training_step", training_step)
        assert run(job) == 130


def as_released(checkpoint):
    """Takes out of its record what release 0.2.0 did not write."""
    state = json.loads((file := Path(checkpoint, "trainer_state.json")).read_text())
    for name in ("packs_windows", "one_shape", "mode", "fell_back"):
        del state["stateful_callbacks"]["gaudi-ext train"][name]
    file.write_text(json.dumps(state))
    manifest.amend(file.parent, [file.name])


def rehearse_here(*words):
    """`gaudi-ext rehearse` within a test that is marked `simulated`, to save the imports.

    Returns the exit status and what was printed. A process can rehearse only once.
    """

    def listen_although_torch_has_loaded(recorder):
        listen(recorder)
        events.torch_has_loaded()

    listen, printed = events.listen, io.StringIO()
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.redirect_stdout(printed),
        contextlib.redirect_stderr(printed),
    ):
        patch.setattr(simulator, "activate", lambda: None)
        patch.setattr(events, "listen", listen_although_torch_has_loaded)
        try:
            status = main(["rehearse", *map(str, words)])
        except SystemExit as stop:
            status = stop.code
    print(printed.getvalue())  # For a test that fails.
    return status, printed.getvalue()


def estimate_here(*words):
    """The JSON of `gaudi-ext estimate`, within a test that is marked `simulated`."""
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(out := io.StringIO()):
        patch.setattr(simulator, "activate", lambda: None)
        assert main(["estimate", *map(str, words), "--json"]) == 0
    return json.loads(out.getvalue())


def save_for_estimates(folder="model", kind="llama", **settings):
    """Large enough that weights and activations, not rounding, decide the memory."""
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 1024}
    config = AutoConfig.for_model(kind, **sizes | settings)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tiny.byte_tokenizer().save_pretrained(folder)
    for name in ("a.jsonl", "b.jsonl"):
        Path(name).write_text('{"text": "one short record"}\n' * 120)


def measured_peak(*words, read=lambda: torch.hpu.max_memory_allocated()):
    """Of two steps of `gaudi-ext train` on the simulated card, in GiB."""
    job = "--data a.jsonl --eval_data b.jsonl --max_steps 2 --save_strategy no --sample_length 0"
    peaks, usual = [], result.save

    def save(*arguments):
        peaks.append(read() / 2**30)
        usual(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(result, "save", save)
        assert main(["train", *job.split(), *map(str, words)]) == 0
    return peaks[0]
