"""LoRA on weights that bitsandbytes has quantized, against the stock Trainer on the CPU."""

import importlib.util

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from optimum_gaudi_ext import GaudiError
from tests.cli.train_jobs import estimate_here, measured_peak, save_for_estimates
from tests.support import tiny

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("bitsandbytes"), reason="run by `make test-compat`"
)
SGD = {**tiny.SGD, "learning_rate": 0.05}


@pytest.fixture(autouse=True)
def _saved_model():
    tiny.model("llama", initializer_range=0.1).save_pretrained("tiny")


def adapted(device, kind="nf4"):
    import peft

    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind)
    model = AutoModelForCausalLM.from_pretrained(
        "tiny", quantization_config=quantization, device_map=device, use_kernels=False
    )
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))


@pytest.mark.hpu
@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"bf16": True},
        pytest.param(
            {"torch_compile": True},
            marks=pytest.mark.long(reason="it compiles a whole model, under the profiler"),
        ),
    ],
    ids=str,
)
def test_nf4_trains_through_the_sdks_operator(flags):
    tiny.arguments(**flags)
    with torch.profiler.profile() as trace:
        found = tiny.outcome(tiny.trainer(adapted("hpu"), **SGD, **flags))
    assert "hpu::dequantize_nf4" in {event.name for event in trace.events()}
    expected = tiny.on_cpu(adapted("cpu"), **SGD)
    for key in ("losses", "norms"):
        tiny.assert_same(found[key], expected[key], tolerance=2e-2 if "bf16" in flags else 1e-4)


@pytest.mark.hpu
@pytest.mark.parametrize(
    ("kind", "lazy", "reason"), [("nf4", True, "not in lazy mode"), ("fp4", False, "only NF4")]
)
def test_what_the_sdk_lacks_is_refused(kind, lazy, reason):
    tiny.arguments(use_lazy_mode=lazy)
    with pytest.raises(GaudiError, match=reason):
        tiny.trainer(adapted("hpu", kind), use_lazy_mode=lazy)


def test_the_train_command_in_4_bits_on_the_cpu_trains_every_adapter():
    """On a CPU with AVX-512, bitsandbytes would repack the weights in the first evaluation."""
    save_for_estimates(num_hidden_layers=2)
    flags = "--model model --max_length 32 --lora_rank 2 --load_in_4bit --max_steps 1"
    measured_peak(*flags.split(), read=int)
    weights = load_file("outputs/model/adapter_model.safetensors")
    assert [name for name, weight in weights.items() if not weight.any()] == []


@pytest.mark.long(
    reason="it quantizes, trains and estimates a model that is large enough to measure"
)
@pytest.mark.simulated
def test_the_train_command_in_4_bits_merges_and_takes_what_estimate_says():
    save_for_estimates(hidden_size=256, intermediate_size=768, num_hidden_layers=6)
    job = ["--model", "model", "--max_length", 32, "--lora_rank", 4, "--load_in_4bit", "--merge"]
    job += ["--gradient_checkpointing", "--per_device_eval_batch_size", 4]
    measured = measured_peak(*job, "--learning_rate", 1e-2)
    assert estimate_here(*job, "--card", "gaudi2")["peak_gib"] == pytest.approx(measured, rel=0.1)

    merged, base = map(AutoModelForCausalLM.from_pretrained, ("outputs/model", "model"))
    assert {weight.dtype for weight in merged.parameters()} == {torch.bfloat16}
    tokens = tiny.byte_tokenizer()("one short record", return_tensors="pt").input_ids
    assert merged(tokens, labels=tokens).loss < base(tokens, labels=tokens).loss - 0.2


@pytest.mark.hpu
def test_under_run_an_8_bit_optimizer_of_the_program_takes_the_steps_of_torchs():
    from optimum_gaudi_ext import GaudiWarning, patching

    patching.flags.hand_down({})
    patching.install()
    from accelerate import Accelerator  # isort: skip

    accelerator = Accelerator()
    from bitsandbytes.optim import PagedAdamW8bit

    torch.manual_seed(0)
    plain, model, data = torch.nn.Linear(80, 80), torch.nn.Linear(80, 80), torch.randn(3, 4, 80)
    model.load_state_dict(plain.state_dict())
    with pytest.warns(GaudiWarning, match="PagedAdamW8bit"):
        prepared = accelerator.prepare(model, PagedAdamW8bit(model.parameters()))
    for network, optimizer in (prepared, (plain, torch.optim.AdamW(plain.parameters()))):
        for batch in data:
            network(batch.to(network.weight.device)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    tiny.assert_same(model.weight.cpu(), plain.weight, 1e-6)


@pytest.mark.hpu
def test_under_run_a_paged_8_bit_lion_is_a_lion():
    from optimum_gaudi_ext import GaudiWarning, patching

    patching.flags.hand_down({})
    patching.install()
    with pytest.warns(GaudiWarning, match="paged_lion_8bit"):
        found = tiny.outcome(tiny.stock_trainer(optim="paged_lion_8bit", max_steps=2))
    expected = tiny.on_cpu(optim="lion_32bit", max_steps=2)
    tiny.assert_same(found["losses"], expected["losses"], 1e-3)
