"""What a job leaves: the saved model, merged if asked, and a sample of its answers."""

import gc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from optimum_gaudi_ext.checkpoints.model_files import staged_model
from optimum_gaudi_ext.finetune.data.rows import Rows
from optimum_gaudi_ext.finetune.data.tokens.preview import shown
from optimum_gaudi_ext.finetune.data.tokens.sequences import UNLEARNT, Tokens, apart
from optimum_gaudi_ext.finetune.job import Job
from optimum_gaudi_ext.finetune.model.adapter_files import AdapterFiles
from optimum_gaudi_ext.finetune.model.loading import LanguageModel
from optimum_gaudi_ext.finetune.model.lora import with_adapter
from optimum_gaudi_ext.finetune.model.merging import merge_in_place
from optimum_gaudi_ext.finetune.model.saving import Saving
from optimum_gaudi_ext.finetune.output.publishing import ADAPTER, point_to_base
from optimum_gaudi_ext.training.distributed import engines

_SAMPLE_SECONDS = 30
_OPENING = 32  # Tokens of a plain text, to go on from.


def save(trainer: Any, job: Job, saving: Saving) -> None:
    """All ranks call this."""
    arguments, folder = trainer.args, Path(trainer.args.output_dir)
    target = folder / ADAPTER if job.merge else folder
    if arguments.should_save:
        saving.remove_other_companions(target)
    # An internal call pushes nothing. Of a merged model, the adapter is not published.
    with engines.whole_fsdp_state(trainer.accelerator):
        trainer.save_model(str(target), _internal_call=job.merge)
    if job.lora and arguments.push_to_hub and arguments.should_save:
        point_to_base(str(target), job.model)


def merge(base: LanguageModel, dtype: torch.dtype, folder: Path, saving: Saving, rank: int) -> None:
    """From the saved adapter and on the CPU, so that neither shards nor 4 bits are in the way."""
    gc.collect()  # The trained model.
    model = _adapted(base, dtype, folder / ADAPTER)
    merge_in_place(model)
    saving.bind(model)
    saving.remove_other_companions(folder)
    model.should_save_on_this_rank = bool  # With --save_on_each_node, not only rank 0 saves.
    with staged_model(folder, rank) as staged:
        model.save_pretrained(staged)
        saving.tokenizer(beside_config=True).save_pretrained(staged)


def _adapted(base: LanguageModel, dtype: torch.dtype | str, folder: Path) -> Any:
    files = AdapterFiles(base)
    adapted = with_adapter(base.load(dtype), files.config(folder))
    files.bind(adapted)
    adapted.load_adapter(str(folder), adapted.active_adapter, torch_device="cpu")
    return adapted.get_base_model().eval()


def samples(
    base: LanguageModel, folder: Path, tokenizer: Any, held_out: Rows, most: int
) -> Iterator[str]:
    """Of the files that a user would open, on the CPU: that works after any engine."""
    prompt, is_text = _prompt(apart(held_out.tokens_of(0))[0])
    most = min(most, base.positions - len(prompt)) if base.positions else most
    yield f"A held-out prompt: {shown(prompt, tokenizer)}"
    loaders: dict[str, Callable[[], Any]] = {
        "Before": lambda: base.load("auto"),
        "After": lambda: _saved(base, folder),
    }
    for name, loader in loaders.items():
        gc.collect()  # One model at a time.
        try:
            answer, stopped = _answer(loader(), prompt, most, draws=is_text)
        except Exception as error:  # The model is saved, so the run has not failed.
            yield f"{name}: no sample ({error})"
            continue
        yield f"{name}: {shown(answer, tokenizer)}" + f" (cut at {len(answer)} tokens)" * (
            not stopped
        )


def _saved(base: LanguageModel, folder: Path) -> Any:
    if not (folder / "adapter_config.json").exists():
        return LanguageModel(str(folder)).load("auto")
    return _adapted(base, "auto", folder)


def _prompt(sequence: Tokens) -> tuple[Tokens, bool]:
    first_learnt = int(np.argmin(sequence & UNLEARNT))
    is_text = first_learnt == 1
    end = min(_OPENING, len(sequence) // 2) if is_text else first_learnt
    return sequence[:end] % UNLEARNT, is_text


def _answer(model: Any, prompt: Tokens, most: int, draws: bool) -> tuple[Tokens, bool]:
    """A text's tokens are drawn, since the likeliest ones soon go round in a loop."""
    tokens = torch.tensor(prompt, dtype=torch.long, device=model.device)[None]
    settings = {"do_sample": draws, "max_new_tokens": most, "max_time": _SAMPLE_SECONDS}
    model.generation_config.max_length = None  # Or it warns of having two limits.
    torch.default_generator.manual_seed(0)
    output = model.generate(
        tokens, attention_mask=torch.ones_like(tokens), pad_token_id=0, **settings
    )
    answer = output[0, len(prompt) :].cpu().numpy()
    return answer, bool(np.isin(answer[-1], model.generation_config.eos_token_id))
