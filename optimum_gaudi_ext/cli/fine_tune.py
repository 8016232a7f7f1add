"""The work of `gaudi-ext train`."""

import math
import os
from typing import Any

import torch
from tqdm.auto import tqdm
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    TrainerCallback,
    default_data_collator,
)

from optimum_gaudi_ext.cli.blocks import pack
from optimum_gaudi_ext.cli.train_checks import as_flag_errors, check_trainer
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.training.arguments import GaudiTrainingArguments
from optimum_gaudi_ext.training.trainer import GaudiTrainer
from optimum_gaudi_ext.training.versions import require_trainer_support


def fine_tune(
    model_name: str, documents: list[str], length: int, arguments: GaudiTrainingArguments
) -> None:
    def say(text: object) -> None:
        if arguments.process_index == 0:
            with tqdm.external_write_mode():  # Not into the middle of a progress bar.
                print(text, flush=True)

    require_trainer_support()
    _check_model(model_name, _load(AutoConfig, model_name), length)
    tokenizer = _load(AutoTokenizer, model_name)
    train_blocks, held_out_blocks = pack(documents, tokenizer, length)
    # Transformers 5 keeps a checkpoint's dtype, and updates vanish in 16-bit weights.
    model = _load(AutoModelForCausalLM, model_name, dtype=torch.float32)
    # Or --dataloader_drop_last could leave nothing to evaluate.
    most = max(len(held_out_blocks) // arguments.world_size, 1)
    arguments.per_device_eval_batch_size = min(arguments.per_device_eval_batch_size, most)
    with as_flag_errors():
        trainer = GaudiTrainer(
            model=model,
            args=arguments,
            data_collator=default_data_collator,
            train_dataset=train_blocks,
            eval_dataset=held_out_blocks,
            processing_class=tokenizer,
        )
    check_trainer(trainer)

    say(trainer.gaudi_plan)
    say(
        f"Training {model_name} on {arguments.device}: {len(train_blocks)} blocks of {length} "
        f"tokens, and {len(held_out_blocks)} more held out."
    )

    class Before(TrainerCallback):
        said = False

        def on_evaluate(self, *_: Any, metrics: Any = None, **__: Any) -> None:
            if not self.said:
                say(f"Held-out loss before: {metrics['eval_loss']:.4f}")
            self.said = True

    # Inside train(), since DeepSpeed can't train once it has been started for evaluation.
    arguments.eval_on_start = True
    trainer.add_callback(Before())
    trainer.train(resume_from_checkpoint=arguments.resume_from_checkpoint)
    after = trainer.evaluate()["eval_loss"]
    if not math.isfinite(after):
        raise GaudiError(
            f"The held-out loss is {after}, so no model is saved. Lower --learning_rate."
        )
    trainer.save_model()
    optimizer = type(getattr(trainer.optimizer, "optimizer", trainer.optimizer)).__name__
    say(f"Held-out loss after: {after:.4f} ({trainer.state.global_step} steps of {optimizer})")
    say(f"Saved the model and its tokenizer in {arguments.output_dir}")


def _load(auto_class: Any, name: str, **options: Any) -> Any:
    if name.startswith((".", "/", "~")) and not os.path.isdir(name):
        raise GaudiError(f"--model {name} can't be loaded: there is no such folder.")
    try:
        return auto_class.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # The Hub, the tokenizers and safetensors each have their own.
        raise GaudiError(f"--model {name} can't be loaded: {error}") from error


def _check_model(name: str, config: Any, length: int) -> None:
    # An encoder such as BERT loads as a causal model too, and then sees the tokens to predict.
    encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", 0)
    if encoder or config.is_encoder_decoder or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise GaudiError(f"--model {name} is a {config.model_type}, not a causal language model.")
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    if positions is not None and 0 < positions < length:
        raise GaudiError(f"--max_length {length} is more than the {positions} that {name} takes.")
