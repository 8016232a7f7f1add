"""Tiny models and data, and one way to train them."""

import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    DataCollatorForLanguageModeling,
    GPT2Config,
    GPT2LMHeadModel,  # noqa: F401  Imported here, so that forked tests don't each import it.
    LlamaConfig,
    LlamaForCausalLM,  # noqa: F401
    PreTrainedTokenizerFast,
    T5Config,
    T5ForConditionalGeneration,
    Trainer,
    TrainingArguments,
)
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from optimum_gaudi_ext import GaudiTrainer, GaudiTrainingArguments, GaudiWarning

VOCABULARY = 64
# Adam and clipping both hide a wrongly scaled gradient.
SGD = {"optim": "sgd", "learning_rate": 0.3, "max_grad_norm": 0}
MODES = {"lazy": {"use_lazy_mode": True}, "eager": {}, "compile": {"torch_compile": True}}
# Where they are not the point, skip them: each is compiled once more, for its check.
KERNELS = ["fused_attention", "fused_rms_norm", "fused_rotary"]
FLAGS = {
    "output_dir": "out",
    "max_steps": 4,
    "logging_steps": 1,
    "learning_rate": 1e-2,
    "per_device_train_batch_size": 4,
    "per_device_eval_batch_size": 4,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


def model(kind="gpt2", dropout=0.0, vocabulary=VOCABULARY, **settings):
    torch.manual_seed(0)
    common = {"vocab_size": vocabulary, "bos_token_id": 0, "eos_token_id": 0, **settings}
    if kind == "t5":
        sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
        config = T5Config(**sizes, dropout_rate=dropout, decoder_start_token_id=0, **common)
        return T5ForConditionalGeneration(config)
    if kind == "gpt2":
        dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
        sizes = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64}
        config = GPT2Config(**sizes | dropouts | common)
    else:
        sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        config = LlamaConfig(**sizes | heads | common, attention_dropout=dropout)
    return AutoModelForCausalLM.from_config(config)


def records(count=32, length=12):
    """Right-padded records with uneven label counts."""
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(1, VOCABULARY, (count, length), generator=generator)
    mask = torch.arange(length) < torch.randint(4, length + 1, (count, 1), generator=generator)
    return [
        {"input_ids": ids, "attention_mask": real.long(), "labels": ids.masked_fill(~real, -100)}
        for ids, real in zip(tokens, mask, strict=True)
    ]


def arguments(**flags):
    return GaudiTrainingArguments(**{**FLAGS, **flags})


def trainer(network=None, trainer_class=GaudiTrainer, options=None, **flags):
    """The arguments come first, as in a script: they load the SDK."""
    args = arguments(**flags)
    options = {"train_dataset": records(), "eval_dataset": records(8), **(options or {})}
    return trainer_class(model=network or model(), args=args, **options)


def stock_trainer(network=None, trainer_class=Trainer, options=None, **flags):
    args = TrainingArguments(**{**FLAGS, **flags})
    options = {"train_dataset": records(), "eval_dataset": records(8), **(options or {})}
    return counting_right(trainer_class(model=network or model(), args=args, **options))


def counting_right(stock):
    """Of GPT-2, and on Transformers 5.3 of any decoder, stock counts each row's first label.

    That release also divides each gradient by the accumulation steps once too often.
    """
    if not stock.is_deepspeed_enabled:
        stock.accelerator.gradient_accumulation_steps = 1

    def without_the_first(batch):
        labels = batch["labels"] if hasattr(batch, "keys") and "labels" in batch else None
        if not torch.is_tensor(labels) or labels.dim() < 2:
            return batch
        return {**batch, "labels": labels.index_fill(-1, labels.new_zeros(1), -100)}

    count, network = getattr(stock, "_get_num_items_in_batch", None), stock.model
    if getattr(network, "can_generate", bool)() and not network.config.is_encoder_decoder:
        stock._get_num_items_in_batch = lambda batches, device: count(
            list(map(without_the_first, batches)), device
        )
    return stock


def outcome(made_trainer, **options):
    """Train, and return what is compared between two runs."""
    made_trainer.train(**options)
    logs = [log for log in made_trainer.state.log_history if "loss" in log]
    assert logs
    return {
        "losses": torch.tensor([log["loss"] for log in logs], dtype=torch.float64),
        "norms": torch.tensor([log["grad_norm"] for log in logs], dtype=torch.float64),
        "weights": whole_weights(made_trainer),
    }


def whole_weights(made_trainer):
    """Sharded ones are read from a saved model, as a user would get them."""
    if not (made_trainer.is_deepspeed_enabled or made_trainer.is_fsdp_enabled):
        return {name: weight.cpu() for name, weight in made_trainer.model.state_dict().items()}
    made_trainer.save_model("whole")
    torch.distributed.barrier()
    unset_hf_deepspeed_config()
    saved = AutoModelForCausalLM.from_pretrained("whole").state_dict()
    weights = {name: weight.clone() for name, weight in saved.items()}
    torch.distributed.barrier()
    return weights


def assert_same(found, expected, tolerance=0.0):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def byte_tokenizer():
    alphabet = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")


def save_language_model(folder):
    tokenizer = byte_tokenizer()
    tokenizer.save_pretrained(folder)
    model(vocabulary=len(tokenizer)).save_pretrained(folder)
    return str(folder)


def uneven_records(count=22, longest=24, seed=2):
    """Unpadded token lists."""
    generator = random.Random(seed)
    lengths = (generator.randint(3, longest) for _ in range(count))
    return [{"input_ids": generator.choices(range(2, VOCABULARY), k=n)} for n in lengths]


def padding_tokenizer(side="right"):
    tokenizer = byte_tokenizer()
    tokenizer.pad_token, tokenizer.mask_token = "<end>", tokenizer.convert_ids_to_tokens(1)
    tokenizer.padding_side = side
    return tokenizer


def causal_options(side="right", count=22):
    collator = DataCollatorForLanguageModeling(padding_tokenizer(side), mlm=False)
    data = {"train_dataset": uneven_records(count), "eval_dataset": uneven_records(10, seed=3)}
    return {**data, "data_collator": collator}


def on_cpu(network=None, options=None, **flags):
    """The oracle: the stock Trainer on the CPU."""
    return outcome(stock_trainer(network, options=options, use_cpu=True, **flags))


def our_warnings(heard):
    return [str(warning.message) for warning in heard if warning.category is GaudiWarning]
