"""What a step must learn, in plain torch on the CPU and one record at a time."""

import random

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import tiny

ROUTER_COEFFICIENT = 0.5
_SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
_ROUTER = {"output_router_logits": True, "router_aux_loss_coef": ROUTER_COEFFICIENT}
_MAMBA = {"attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 4, "num_experts": 1}
_MAMBA |= {"use_mamba_kernels": False}
KINDS = {
    "dense": ("llama", {}),
    "window": ("mistral", {"sliding_window": 3}),
    "experts": ("qwen3_moe", {**_ROUTER, "num_experts": 4, "num_experts_per_tok": 2}),
    "recurrent": ("jamba", {**_MAMBA, "num_experts_per_tok": 1, "router_aux_loss_coef": 0.0}),
}


def build(kind, lora=False, vocabulary=tiny.VOCABULARY, **settings):
    """With large weights, so that a record's neighbours would change its loss much."""
    torch.manual_seed(0)
    name, particular = KINDS[kind]
    tokens = {"vocab_size": vocabulary, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
    experts = {"moe_intermediate_size": 16} if kind == "experts" else {}
    config = AutoConfig.for_model(name, **_SIZES | tokens | particular | experts | settings)
    model = AutoModelForCausalLM.from_config(config)
    if not lora:
        return model
    adapter = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    adapter.task_type = "CAUSAL_LM"
    return get_peft_model(model, adapter)


def records(count, seed=0, longest=9):
    """Of uneven lengths, some with a prompt that is not learnt."""
    generator, made = random.Random(seed), []
    for _ in range(count):
        tokens = generator.choices(range(2, tiny.VOCABULARY), k=generator.randint(3, longest))
        prompt = generator.randint(0, len(tokens) - 2)
        made.append({"input_ids": tokens, "labels": [-100] * prompt + tokens[prompt:]})
    return made


def loss(model, micro_batches, smoothing=0.0):
    """The mean over all labels, plus the router's loss as a mean over the micro-batches."""
    total, count, balance = 0, 0, 0
    for batch in micro_batches:
        scores = []
        for record in batch:
            output = model(input_ids=torch.tensor([record["input_ids"]]), use_cache=False)
            wanted = torch.tensor(record["labels"][1:])
            logits = output.logits[0, :-1]
            total += cross_entropy(logits, wanted, reduction="sum", label_smoothing=smoothing)
            count += int((wanted != -100).sum())
            scores += getattr(output, "router_logits", None) or ()
        if scores:
            balance += _imbalance(torch.cat(scores), model.config.num_experts_per_tok)
    return total / max(count, 1) + ROUTER_COEFFICIENT * balance / len(micro_batches)


def _imbalance(scores, chosen):
    """Switch Transformer's: each expert's share of the tokens, times its mean probability."""
    probabilities, experts = scores.softmax(-1), scores.shape[-1]
    picks = torch.nn.functional.one_hot(probabilities.topk(chosen).indices, experts)
    return experts * (picks.sum(1).float().mean(0) * probabilities.mean(0)).sum()


def after_steps(model, steps, smoothing=0.0, loss_of=loss):
    """The losses and the weights of plain SGD. Each step is a list of micro-batches."""
    optimizer, losses = torch.optim.SGD(model.parameters(), tiny.SGD["learning_rate"]), []
    for micro_batches in steps:
        optimizer.zero_grad()
        (value := loss_of(model, micro_batches, smoothing)).backward()
        optimizer.step()
        losses.append(value.item())
    return {
        "losses": torch.tensor(losses, dtype=torch.float64),
        "weights": dict(model.state_dict()),
    }


def assert_learnt(trainer, expected, tolerance=2e-5):
    found = tiny.outcome(trainer)
    tiny.assert_same({name: found[name] for name in expected}, expected, tolerance)
