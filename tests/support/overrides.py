"""For each method that the Trainer's docs invite one to override, two overrides that change a run.

One calls `super()` and one does not. Each is right on the stock Trainer, also after a resume.
"""

import itertools
from types import CellType, FunctionType

import torch
from accelerate import skip_first_batches
from torch.utils.data import DataLoader, Subset
from transformers import get_constant_schedule_with_warmup
from transformers.trainer_utils import PredictionOutput


def reversed_loader(trainer, records):
    backwards = Subset(records, range(len(records))[::-1])
    size = trainer.args.per_device_train_batch_size
    return trainer.accelerator.prepare(
        DataLoader(backwards, size, collate_fn=trainer.data_collator)
    )


def shortened(batch):
    return {name: rows[:, :-1] for name, rows in batch.items()}


class Shortening:
    def __init__(self, loader):
        self.loader, self.dataset = loader, loader.dataset

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        return map(shortened, self.loader)


def sgd(trainer):
    return torch.optim.SGD(trainer.model.parameters(), lr=0.1, momentum=0.5)


class WithSuper:
    def get_train_dataloader(self):
        loader = super().get_train_dataloader()
        loader.base_dataloader.collate_fn = lambda rows: shortened(self.data_collator(rows))
        return loader

    def get_resumed_dataloader(self, dataloader, num_batches):
        self.skipped = num_batches
        return Shortening(super().get_resumed_dataloader(dataloader, num_batches))

    def get_eval_dataloader(self, eval_dataset=None):
        return super().get_eval_dataloader(self.train_dataset[:5])

    def get_test_dataloader(self, test_dataset):
        return super().get_test_dataloader(test_dataset[1:])

    def get_batch_samples(self, epoch_iterator, num_batches, device):
        return super().get_batch_samples(map(shortened, epoch_iterator), num_batches, device)

    def create_optimizer(self, *model):
        super().create_optimizer(*model).param_groups[0]["lr"] /= 2
        return self.optimizer

    def create_scheduler(self, num_training_steps, optimizer=None):
        return super().create_scheduler(3 * num_training_steps, optimizer)

    def get_decay_parameter_names(self, model):
        return super().get_decay_parameter_names(model)[1:]

    def training_step(self, model, inputs, num_items_in_batch=None):
        return 2 * super().training_step(model, shortened(inputs), num_items_in_batch)

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        loss = loss + outputs.logits.square().mean()
        return (loss, outputs) if return_outputs else loss

    def prediction_step(self, model, inputs, prediction_loss_only, ignore_keys=None):
        loss, logits, labels = super().prediction_step(model, inputs, False, ignore_keys)
        self.seen = logits[0, 0, 0].item()
        return loss, logits[:, :2], labels

    def evaluate(self, *positional, **keywords):
        metrics = super().evaluate(*positional, **keywords)
        return {**metrics, "eval_loss": -metrics["eval_loss"]}

    def predict(self, test_dataset, *positional, **keywords):
        return super().predict(test_dataset[:3], *positional, **keywords)

    def log(self, logs, start_time=None):
        super().log({**logs, "loss": logs["loss"] + 1} if "loss" in logs else logs, start_time)

    def floating_point_ops(self, inputs):
        return super().floating_point_ops(inputs) * 2

    def save_model(self, output_dir=None, _internal_call=False):
        super().save_model(output_dir, _internal_call)
        self.saves = getattr(self, "saves", 0) + 1

    def _load_best_model(self):
        super()._load_best_model()
        self.model = type(self.model).from_pretrained("out/checkpoint-1").to(self.args.device)


class WithoutSuper:
    def get_train_dataloader(self):
        return reversed_loader(self, self.train_dataset)

    def get_resumed_dataloader(self, dataloader, num_batches):
        self.skipped = num_batches
        return Shortening(skip_first_batches(dataloader, num_batches))

    def get_eval_dataloader(self, eval_dataset=None):
        return reversed_loader(self, self.eval_dataset[:4])

    def get_test_dataloader(self, test_dataset):
        return reversed_loader(self, test_dataset)

    def get_batch_samples(self, epoch_iterator, num_batches, device):
        batches = list(map(shortened, itertools.islice(epoch_iterator, num_batches)))
        count = sum(batch["labels"][:, 1:].ne(-100).sum() for batch in batches)
        return batches, self.accelerator.gather(count).sum() if batches else None

    def create_optimizer(self, *model):
        self.optimizer = self.optimizer or sgd(self)
        return self.optimizer

    def create_scheduler(self, num_training_steps, optimizer=None):
        self.lr_scheduler = get_constant_schedule_with_warmup(optimizer or self.optimizer, 2)
        return self.lr_scheduler

    def get_decay_parameter_names(self, model):
        return [name for name, _ in model.named_parameters() if "norm" in name]

    def training_step(self, model, inputs, num_items_in_batch=None):
        with self.compute_loss_context_manager():
            loss, outputs = self.compute_loss(model.train(), self._prepare_inputs(inputs), True)
        loss = (loss + outputs.logits.square().mean()) / self.args.gradient_accumulation_steps
        self.accelerator.backward(loss)
        return loss.detach()

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        return (outputs.loss, outputs) if return_outputs else outputs.loss

    def prediction_step(self, model, inputs, prediction_loss_only, ignore_keys=None):
        with torch.no_grad(), self.compute_loss_context_manager():
            outputs = model(**self._prepare_inputs(inputs))
        self.seen = outputs.logits[0, 0, 0].item()
        return outputs.loss, outputs.logits[:, :2], inputs["labels"]

    def evaluate(self, *_, **__):
        return {"eval_loss": next(self.model.parameters()).sum().item()}

    def predict(self, test_dataset, *_, **__):
        return PredictionOutput(next(self.model.parameters()).detach().cpu().numpy(), None, {})

    def log(self, logs, start_time=None):
        self.state.log_history.append({**logs, "step": -self.state.global_step})

    def floating_point_ops(self, inputs):
        return 7

    def save_model(self, output_dir=None, _internal_call=False):
        self.saves = getattr(self, "saves", 0) + 1
        if self.args.should_save:
            self.model.save_pretrained(output_dir or self.args.output_dir)

    def _load_best_model(self):
        self.model = type(self.model).from_pretrained("out/checkpoint-1").to(self.args.device)


METHODS = [name for name in vars(WithSuper) if not name.startswith("__")]


def subclass(kind, names, base):
    """Of `base`, with only these of `kind`'s methods."""
    made = type("Own", (base,), {})
    for name in names:  # Each gets a `super()` that starts from the new class.
        method = vars(kind)[name]
        cells = tuple(CellType(made) for _ in method.__closure__ or ())
        own = FunctionType(method.__code__, method.__globals__, name, method.__defaults__, cells)
        setattr(made, name, own)
    return type("Finished", (made,), {})
