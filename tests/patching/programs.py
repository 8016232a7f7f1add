"""Programs in the forms of Transformers' examples, and ways to run them."""

import contextlib
import io
import json
import shlex
from pathlib import Path

import pytest

from optimum_gaudi_ext.cli.main import main
from tests.support import tiny
from tests.support.processes import script

MODES = {"eager": [], "lazy": ["--use_lazy_mode"], "compile": ["--torch_compile"]}
FEW_KERNELS = ["--skip_replacements", *tiny.KERNELS[1:]]  # Each is compiled for its check.
STEPS = shlex.split(
    "--output_dir out --max_steps 4 --logging_steps 1 --learning_rate 0.01 --report_to none "
    "--per_device_train_batch_size 4 --disable_tqdm true"
)
RECORDS = """
    draws = torch.Generator().manual_seed(1)
    records = [{"input_ids": row} for row in torch.randint(1, 64, (32, 12), generator=draws)]
"""
# It seeds and loads before it builds its arguments, and calls its parents by name.
WITH_A_TRAINER = f"""
    import json, os, sys
    from dataclasses import dataclass
    import torch, transformers
    from transformers import HfArgumentParser, Trainer, TrainingArguments, set_seed

    class Own(Trainer):
        def __init__(self, model, settings):
            Trainer.__init__(self, model, settings, train_dataset=records)

    @dataclass
    class Settings(TrainingArguments):
        warmup_ratio: float = 0.5

        def __post_init__(self):
            TrainingArguments.__post_init__(self)
    {RECORDS}
    set_seed(3)
    loading = json.loads(os.environ.get("LOADING", "{{}}"))
    if classifies := "CLASSES" in os.environ:
        auto = transformers.AutoModelForSequenceClassification
        records = [{{**one, "labels": n % 2}} for n, one in enumerate(records)]
    else:
        auto = transformers.AutoModelForCausalLM
        records = [{{**one, "labels": one["input_ids"]}} for one in records]
    model = auto.from_pretrained("model", pad_token_id=0, **loading)
    place = model.device.type
    (args,) = HfArgumentParser(Settings).parse_args_into_dataclasses()
    trainer = (Trainer(model, args, train_dataset=records) if classifies else Own(model, args))
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.save_model()
    seen = {{
        "losses": [log["loss"] for log in trainer.state.log_history if "loss" in log],
        "loaded on": place,
        "device": model.device.type,
        "classes": [one.__name__ for one in type(trainer).__mro__],
        "optimizer": type(trainer.optimizer.optimizer).__name__,
        "attention": model.config._attn_implementation,
        "plan": str(getattr(trainer, "gaudi_plan", "")),
        "size": args.world_size,
    }}
    json.dump(seen, open(f"seen-{{args.process_index}}.json", "w"))
"""
WITH_A_LOOP = f"""
    import json
    import torch
    from accelerate import Accelerator
    from accelerate.utils import set_seed
    from transformers import AutoModelForCausalLM

    set_seed(3)
    accelerator = Accelerator(gradient_accumulation_steps=2)
    {RECORDS}
    model = AutoModelForCausalLM.from_pretrained("model")
    loader = torch.utils.data.DataLoader(records, batch_size=4, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    prepared, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    prepared.train()
    losses = []
    for batch in loader:
        with accelerator.accumulate(prepared):
            loss = prepared(**batch, labels=batch["input_ids"]).loss
            accelerator.backward(loss)
            accelerator.clip_grad_norm_(prepared.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    accelerator.save_state("state")
    seen = {{
        "losses": losses,
        "device": model.device.type,
        "attention": model.config._attn_implementation,
        "plan": str(getattr(accelerator, "gaudi_plan", "")),
    }}
    json.dump(seen, open("seen-0.json", "w"))
"""


def save_model():
    tokenizer = tiny.padding_tokenizer()
    tokenizer.save_pretrained("model")
    tiny.model("llama", vocabulary=len(tokenizer), num_hidden_layers=1).save_pretrained("model")


def written(source):
    save_model()
    return script(source)


def run(*words, status=0):
    """In this process. Returns what was printed to standard error."""
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        try:
            found = main(["run", *map(str, words)])
        except SystemExit as stop:
            found = stop.code or 0
    assert found == status, printed.getvalue()
    return printed.getvalue()


def seen(rank=0):
    return json.loads(Path(f"seen-{rank}.json").read_text())


def on_the_cpu(*words):
    """The oracle: the same program on the stock classes. It comes last, as it can't be undone."""
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCELERATE_USE_CPU", "true")
        run("--unpatched", *words)


def mode_of(plan):
    return next(line.split()[1] for line in plan.splitlines() if line.split()[:1] == ["mode"])
