"""A step's peak memory with and without the chunked loss and the static experts.

Measured on the simulator's allocator. Writes a section of docs/performance.md.
"""

import tempfile

from report import publish, table

from optimum_gaudi_ext import simulator

simulator.activate()

from optimum_gaudi_ext import GaudiTrainer, GaudiTrainingArguments  # noqa: E402  # isort: skip
import torch  # noqa: E402
import transformers  # noqa: E402

from tests.support.counting import InSteps  # noqa: E402

ROWS, LENGTH, VOCABULARY = 2, 512, 151_936
SIZES = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
SIZES |= {"num_hidden_layers": 4, "intermediate_size": 128}
EXPERTS = {"num_local_experts": 64, "num_experts_per_tok": 4, "vocab_size": 256}


def peak(config, skipped, compiles):
    """Bytes above those of the weights, up to the optimizer's step."""
    with tempfile.TemporaryDirectory() as folder:
        flags = {"max_steps": 1, "per_device_train_batch_size": ROWS, "save_strategy": "no"}
        flags["torch_compile"] = compiles
        args = GaudiTrainingArguments(folder, bf16=True, skip_replacements=skipped, **flags)
        transformers.set_seed(0)
        tokens = torch.randint(config.vocab_size, (ROWS, LENGTH))
        records = [{"input_ids": one, "labels": one} for one in tokens]
        model = transformers.AutoModelForCausalLM.from_config(config)
        counted = InSteps(trainer := GaudiTrainer(model, args, train_dataset=records))
        trainer.train()
    return counted.peaks[0]


def peaks(config, skipped):
    return [peak(config, skipped, compiles) for compiles in (True, False)]


if __name__ == "__main__":
    logits, results = 4 * ROWS * LENGTH * VOCABULARY, []
    for name, skipped in {"stock loss": ["chunked_loss"], "`chunked_loss`": None}.items():
        found = peaks(transformers.LlamaConfig(**SIZES, vocab_size=VOCABULARY), skipped)
        texts = [f"{n / 2**20:.0f} MB, {n / logits:.2f} times the fp32 logits" for n in found]
        results.append([f"{VOCABULARY:,} tokens in the vocabulary", name, *texts])
    # The stock loop does not compile, and the SDK's operator is no kernel in eager mode.
    forms = {
        "stock loop": (["static_experts"], [False]),
        "`static_experts`": (["fused_experts"], [True, False]),
        "`fused_experts`": (None, [True]),
    }
    for name, (skipped, modes) in forms.items():
        found = {
            on: peak(transformers.MixtralConfig(**SIZES, **EXPERTS), skipped, on) for on in modes
        }
        texts = [f"{found[on] / 2**20:.0f} MB" if on in found else "" for on in (True, False)]
        results.append(["64 experts, 4 for each token", name, *texts])
    print(text := table(["Model", "With", "Peak in compile mode", "In eager mode"], results))
    publish("memory", text)
