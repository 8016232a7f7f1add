"""A hand-written loop to copy: it fine-tunes a causal language model on paragraphs of text.

    gaudi-ext run examples/custom_loop.py --output_dir out --use_habana --torch_compile --bf16

Run the same command again, and it goes on from the last validation exactly.
"""

from optimum_gaudi_ext import GaudiAccelerator, report_to_sweep  # isort: skip

import argparse
import dataclasses
import math
import random
from pathlib import Path
from pydoc_data.topics import topics

import torch
import yaml
from accelerate import PartialState
from accelerate.utils import ProjectConfiguration, broadcast_object_list, set_seed
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

DEFAULTS = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text())


@dataclasses.dataclass
class Progress:
    """Saved with the model, the optimizer, the scheduler and the random generators."""

    step: int = 0
    epoch: int = 0
    batches: int = 0  # Of this epoch.
    best_loss: float = math.inf

    def state_dict(self):
        return dataclasses.asdict(self)

    def load_state_dict(self, state):
        vars(self).update(state)


def make_loaders(args, config, tokenizer):
    text = Path(args.data).read_text("utf-8-sig") if args.data else "\n\n".join(topics.values())
    paragraphs = sorted({part.strip() for part in text.split("\n\n") if len(part.split()) > 3})
    random.Random(0).shuffle(paragraphs)
    records = tokenizer(paragraphs, truncation=True, max_length=config["max_length"])["input_ids"]
    held_out = min(max(len(records) // 10, 1), 32)

    def collate(rows):
        width = max(map(len, rows))
        ids = torch.tensor([row + [0] * (width - len(row)) for row in rows])
        real = torch.arange(width) < torch.tensor([[len(row)] for row in rows])
        return {"input_ids": ids, "attention_mask": real.long(), "labels": ids.where(real, -100)}

    # With generators of their own, the loaders never disturb dropout's.
    return [
        DataLoader(
            part,
            config["batch_size"],
            shuffle=training,
            drop_last=training,
            collate_fn=collate,
            generator=torch.Generator(),
        )
        for part, training in ((records[held_out:], True), (records[:held_out], False))
    ]


@torch.no_grad()
def validate(accelerator, model, loader):
    """The mean loss per token. It reads from the device once."""
    model.eval()
    sums = torch.zeros(2, device=accelerator.device)
    for batch in loader:
        labels = batch.pop("labels")[:, 1:]
        logits = model(**batch).logits[:, :-1].float()
        losses = torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
        per_row = torch.stack([losses.sum(1), (labels != -100).sum(1).float()], dim=1)
        sums += accelerator.gather_for_metrics(per_row).sum(0)
    model.train()
    loss, tokens = sums.tolist()
    return loss / tokens


def report(accelerator, trial, loss, step):
    report_to_sweep({"eval_loss": loss}, step)  # For `gaudi-ext sweep`. Else it does nothing.
    pruned = False
    if trial is not None and accelerator.is_main_process:  # For an Optuna study of your own.
        trial.report(loss, step)
        pruned = trial.should_prune()
    if broadcast_object_list([pruned])[0]:
        import optuna

        close_logs(accelerator)
        raise optuna.TrialPruned


def train(args, config, trial=None):
    """Returns the best validation loss. Give each trial its own `args.output_dir`."""
    accelerator = GaudiAccelerator(
        use_habana=args.use_habana,
        use_lazy_mode=args.use_lazy_mode,
        torch_compile=args.torch_compile,
        cpu=args.use_cpu,
        mixed_precision="bf16" if args.bf16 else None,
        gradient_accumulation_steps=config["gradient_accumulation_steps"],
        step_scheduler_with_optimizer=False,
        log_with="tensorboard",  # Accelerate logs on the main process only.
        project_config=ProjectConfiguration(
            args.output_dir, automatic_checkpoint_naming=True, total_limit=2
        ),
    )
    accelerator.print(accelerator.gaudi_plan)
    accelerator.init_trackers("runs")
    set_seed(config["seed"], device_specific=True)

    tokenizer = AutoTokenizer.from_pretrained(config["model"])
    model = AutoModelForCausalLM.from_pretrained(config["model"], dtype=torch.float32).train()
    loaders = make_loaders(args, config, tokenizer)
    order = loaders[0].generator
    for loader in loaders if config["shape_buckets"] else ():
        accelerator.use_shape_buckets(loader, model, config["shape_buckets"])
    optimizer = accelerator.adamw(
        model.parameters(), config["learning_rate"], weight_decay=config["weight_decay"]
    )
    schedule = get_linear_schedule_with_warmup(
        optimizer, config["warmup_steps"], config["max_steps"]
    )
    model, optimizer, schedule, batches, held_out = accelerator.prepare(
        model, optimizer, schedule, *loaders
    )
    if len(batches) == 0:
        raise SystemExit("The text has too few paragraphs for one batch. Lower --batch_size.")

    progress = Progress()
    accelerator.register_for_checkpointing(progress)
    if any(Path(args.output_dir, "checkpoints").glob("checkpoint_*")):
        accelerator.print(f"Resumed from {accelerator.load_state()} at step {progress.step}.")

    def after_step(loss):
        progress.step += 1
        if progress.step % config["logging_steps"] == 0:  # The only read between validations.
            mean = accelerator.gather(loss.detach()[None]).mean().item()
            accelerator.log({"loss": mean, "lr": schedule.get_last_lr()[0]}, progress.step)
        if progress.step % config["eval_steps"] and progress.step < config["max_steps"]:
            return
        eval_loss = validate(accelerator, model, held_out)
        accelerator.log({"eval_loss": eval_loss}, progress.step)
        accelerator.print(f"step {progress.step}: validation loss {eval_loss:.4f}")
        report(accelerator, trial, eval_loss, progress.step)
        if not math.isfinite(eval_loss):  # Before such a state could replace a good one.
            raise FloatingPointError(f"The validation loss is {eval_loss}.")
        if eval_loss < progress.best_loss:
            progress.best_loss = eval_loss
            save_best(accelerator, model, tokenizer, Path(args.output_dir, "best"))
        accelerator.save_state()

    while progress.step < config["max_steps"]:
        order.manual_seed(config["seed"] + progress.epoch)
        for batch in accelerator.skip_first_batches(batches, progress.batches):
            with accelerator.accumulate(model):
                loss = model(**batch).loss
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), config["max_grad_norm"])
                optimizer.step()
                optimizer.zero_grad()
            progress.batches += 1
            if progress.batches == len(batches):
                progress.epoch, progress.batches = progress.epoch + 1, 0
            if accelerator.sync_gradients:
                schedule.step()
                after_step(loss)
                if progress.step == config["max_steps"]:
                    break

    accelerator.print(f"Best validation loss: {progress.best_loss:.4f}")
    close_logs(accelerator)
    return progress.best_loss


def close_logs(accelerator):
    """`end_training` would also end the process group, which the next trial needs."""
    for tracker in accelerator.trackers:
        tracker.finish()


def save_best(accelerator, model, tokenizer, folder):
    weights = accelerator.get_state_dict(model)  # On every process, since it may be sharded.
    if accelerator.is_main_process:
        plain = accelerator.unwrap_model(model, keep_torch_compile=False)
        plain.save_pretrained(folder, state_dict=weights)
        tokenizer.save_pretrained(folder)


def parse(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--config", help="a YAML file with any of the keys of custom_loop.yaml")
    parser.add_argument("--data", help="a UTF-8 text file; unset, the Python manual")
    parser.add_argument("--output_dir", default="outputs/custom_loop")
    for name in ("use_habana", "use_lazy_mode"):
        parser.add_argument(f"--{name}", action=argparse.BooleanOptionalAction)
    for name in ("torch_compile", "use_cpu", "bf16"):
        parser.add_argument(f"--{name}", action="store_true")
    for name, default in DEFAULTS.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)

    if file := parser.parse_args(argv).config:
        settings = yaml.safe_load(Path(file).read_bytes()) or {}
        if unknown := settings.keys() - DEFAULTS.keys():
            parser.error(f"{file} has keys that mean nothing here: {sorted(unknown)}")
        # As text, which the parser converts: YAML reads 5e-5 as text anyway.
        parser.set_defaults(**{name: str(value) for name, value in settings.items()})
    args = parser.parse_args(argv)
    return args, {name: getattr(args, name) for name in DEFAULTS}


if __name__ == "__main__":
    train(*parse())
    PartialState().destroy_process_group()
