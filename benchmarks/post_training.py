"""Host reads and graphs of one post-training or generation run. Prints one line of JSON.

`peers.py` runs it, also in optimum-habana's environment.
"""

import argparse
import contextlib
import json
import random
import sys
import tempfile

from workload import LOG_EVERY, SIZES, make_model, stand_in_for_torchvision, watch

SIZE, NEW_TOKENS, LAST_STEPS = SIZES["tiny"], 56, 10
ON_THE_CARD = {"use_habana": True, "use_lazy_mode": True}


def counts():
    from optimum_gaudi_ext.simulator import read_counts

    return read_counts().host_reads, read_counts().distinct_graphs


def generate(system):
    settings = {"max_new_tokens": NEW_TOKENS, "pad_token_id": 0, "eos_token_id": SIZE["vocabulary"]}
    if system == "ours":
        from optimum_gaudi_ext import GaudiAccelerator

        model = GaudiAccelerator(**ON_THE_CARD).prepare(make_model("Llama", SIZE))
    else:
        if system == "optimum-habana":
            stand_in_for_torchvision()
            from optimum.habana.transformers.modeling_utils import adapt_transformers_to_gaudi

            adapt_transformers_to_gaudi()
            settings |= {"lazy_mode": True, "ignore_eos": False}  # All three look for the end.
        model = make_model("Llama", SIZE).to("hpu")
    import torch

    prompts, before = torch.arange(1, 41).view(4, 10).to("hpu"), counts()
    mask = torch.ones(4, 10, dtype=torch.long).to("hpu")
    tokens = model.eval().generate(prompts, attention_mask=mask, use_cache=True, **settings)
    assert tokens.shape == (4, 10 + NEW_TOKENS)
    return {"reads": counts()[0] - before[0], "graphs": counts()[1] - before[1], "late": None}


def train(kind, system, folder, steps):
    if system == "ours":
        from optimum_gaudi_ext import trl

        prefix, flags = "Gaudi", {**ON_THE_CARD, "shape_buckets": 2}
    else:
        import trl

        prefix, flags = "", {"model_init_kwargs": {"device_map": None, "use_kernels": False}}
    from datasets import Dataset
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    generator, options = random.Random(0), {}

    def text():
        return "".join(f" {generator.randrange(1, 512)}" for _ in range(generator.randint(4, 40)))

    columns = {"SFT": ["completion"], "DPO": ["chosen", "rejected"], "GRPO": []}[kind]
    records = [{name: text() for name in ("prompt", *columns)} for _ in range(4 * steps)]
    if kind == "GRPO":
        flags |= {"num_generations": 2, "max_completion_length": NEW_TOKENS}
        options["reward_funcs"] = lambda completions, **_: [len(one) / 99 for one in completions]
    flags |= {"max_steps": steps, "per_device_train_batch_size": 4, "logging_steps": LOG_EVERY}
    args = getattr(trl, f"{prefix}{kind}Config")(folder, save_strategy="no", **flags)
    words = Tokenizer(models.WordLevel({str(n): n for n in range(SIZE["vocabulary"])}, "0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    options["processing_class"] = PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="0", pad_token="0"
    )
    make_model("Llama", SIZE).save_pretrained(folder)
    trainer = getattr(trl, f"{prefix}{kind}Trainer")(
        folder, args=args, train_dataset=Dataset.from_list(records), **options
    )
    before, ends = counts(), []
    watch(trainer, on_end=lambda: ends.append(counts()))
    trainer.train()
    return {
        "reads": (counts()[0] - before[0]) / steps,
        "graphs": counts()[1] - before[1],
        "late": ends[-1][1] - ends[-1 - LAST_STEPS][1],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["SFT", "DPO", "GRPO", "generate"])
    parser.add_argument("--system", choices=["stock", "optimum-habana", "ours"])
    parser.add_argument("--steps", type=int)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        if options.kind == "generate":
            found = generate(options.system)
        else:
            found = train(options.kind, options.system, folder, options.steps)
    print(json.dumps(found))
