"""Trains every causal-LM architecture that builds from a tiny config on the simulator.

Each is compared with the stock Trainer on the CPU. Writes a section of docs/performance.md.
"""

import argparse
import collections
import contextlib
import copy
import io
import multiprocessing
import re
import resource
import signal
import tempfile
import traceback
import warnings
from pathlib import Path

from report import publish, table

from optimum_gaudi_ext import simulator

simulator.activate()

from optimum_gaudi_ext import GaudiTrainer, GaudiTrainingArguments  # noqa: E402  # isort: skip
import torch  # noqa: E402
import transformers  # noqa: E402
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES  # noqa: E402

STEPS, TOLERANCE, MAX_PARAMETERS = 3, 1e-4, 30_000_000
SMALL = {
    r"(hidden_size|d_model|n_embd|emb_dim|embed_dim|embedding_size|word_embed_proj_dim)": 64,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|d_inner|dff|d_ff)(_mlp)?": 64,
    r"(num_hidden_layers|num_layers|n_layers?|(en|de)coder_layers)": 4,
    r"(num_attention_heads|n_heads?|num_key_value_heads|(en|de)coder_attention_heads)": 4,
    r"(head_dim|d_head|rotary_dim|v_head_dim|.*_lora_rank)": 16,
    r"(qk_rope_head_dim|qk_nope_head_dim)": 8,
    r"(num_experts|num_local_experts|n_routed_experts|moe_num_experts)": 4,
    r"(num_experts_per_tok|moe_k|moe_topk|top_k_experts)": 2,
    r"(n_group|topk_group|first_k_dense_replace)": 1,
    r"(mamba_n_heads|mamba_num_heads)": 8,
    r"(mamba_d_head|mamba_head_dim|mamba_d_state|ssm_state_size|(mamba_)?chunk_size)": 16,
    r"vocab_size(_per_layer_input)?": 128,
    r"(pad|bos|eos)_token_id": 1,
}


def shrunk(config, fill_unset):
    """A new config of the same class, given only the sizes, so that it derives the rest."""
    settings = {}
    for key, value in config.to_dict().items():
        if isinstance(vars(config).get(key), transformers.PreTrainedConfig):
            settings[key] = shrunk(vars(config)[key], fill_unset)
        elif isinstance(value, float) and re.search("drop|jitter", key):
            settings[key] = 0.0
        elif type(value) is int or (fill_unset and value is None):
            for pattern, size in SMALL.items():
                if re.fullmatch(pattern, key):
                    settings[key] = size
    if "qk_rope_head_dim" in settings:
        settings.pop("head_dim", None)
    if hasattr(config, "is_decoder"):
        settings["is_decoder"] = True
    return type(config)(**settings)


def build(name, fill_unset):
    config = shrunk(transformers.AutoConfig.for_model(name), fill_unset)
    with torch.device("meta"):
        if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > MAX_PARAMETERS:
            raise MemoryError("not tiny")
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def rows():
    tokens = torch.randint(3, 100, (2 * STEPS, 16), generator=torch.Generator().manual_seed(0))
    masks = torch.arange(16) < torch.tensor([[16], [11]] * STEPS)
    return [
        {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
        for ids, mask in zip(tokens, masks, strict=True)
    ]


def train(trainer_class, args, model):
    """Return the losses and the host reads inside steps."""
    reads = []

    class Witness(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            reads.append(-simulator.read_counts().host_reads)

        def on_step_end(self, *_, **__):
            reads[-1] += simulator.read_counts().host_reads

    trainer = trainer_class(model=model, args=args, train_dataset=rows(), callbacks=[Witness()])
    trainer.train()
    return torch.tensor([log["loss"] for log in trainer.state.log_history[:STEPS]]), sum(reads)


def first_reader(model):
    """The function that makes the first host read of a forward pass."""
    found = []

    class Spy(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, _, arguments=(), keywords=None):
            before = simulator.read_counts().host_reads
            result = operator(*arguments, **(keywords or {}))
            if simulator.read_counts().host_reads > before:
                stack = traceback.extract_stack()
                ours = [
                    f for f in stack if re.search("/(transformers|optimum_gaudi_ext)/", f.filename)
                ]
                found.append(f"{Path(ours[-1].filename).stem}.{ours[-1].name}")
            return result

    batch = {
        key: value.to("hpu") for key, value in transformers.default_data_collator(rows()).items()
    }
    with Spy():
        model.train()(**batch)
    return found[0] if found else "the backward pass"


def give_up(*_):
    raise TimeoutError


def examine(name):
    torch.set_num_threads(1)
    resource.setrlimit(resource.RLIMIT_DATA, (10 * 2**30,) * 2)
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(120)
    warnings.simplefilter("ignore")
    silence = io.StringIO()
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(silence),
        contextlib.redirect_stderr(silence),
    ):
        flags = {"output_dir": folder, "max_steps": STEPS, "per_device_train_batch_size": 2}
        flags |= {"optim": "sgd", "learning_rate": 0.1, "logging_steps": 1, "save_strategy": "no"}
        flags |= {"logging_nan_inf_filter": False, "log_level": "critical"}
        GaudiTrainingArguments(**flags, use_lazy_mode=True)  # First, to load the SDK in time.
        transformers.logging.set_verbosity(50)
        for fill_unset in (False, True):  # Some defaults leave a size unset that the model needs.
            try:
                model = build(name, fill_unset)
                on_cpu = transformers.TrainingArguments(**flags, use_cpu=True)
                expected, _ = train(transformers.Trainer, on_cpu, copy.deepcopy(model))
                assert expected.isfinite().all()
                break
            except Exception as error:
                if fill_unset:
                    return name, "unbuilt", repr(error)[:100]
        try:
            found, reads = train(GaudiTrainer, GaudiTrainingArguments(**flags), model)
            if not torch.allclose(found, expected, rtol=TOLERANCE, atol=TOLERANCE):
                return name, "differs", f"by {(found - expected).abs().max():.0e}"
            return (name, "reads", first_reader(model)) if reads else (name, "clean", "")
        except Exception as error:
            return name, "fails", " ".join(f"{type(error).__name__}: {error}".split())[:110]


def summary(results):
    counts = collections.Counter(outcome for _, outcome, _ in results)
    groups = collections.defaultdict(list)
    titles = {"fails": "Fails", "differs": "Another loss", "reads": "Reads from the device"}
    for name, outcome, detail in results:
        if outcome in titles:
            place = re.sub(r"^modeling_\w+\.", "the model's ", detail)
            groups[f"{titles[outcome]}: {place}"].append(name)
    findings = [[why, ", ".join(groups[why])] for why in sorted(groups)]
    unbuilt = ", ".join(name for name, outcome, _ in results if outcome == "unbuilt")
    return (
        f"Of the {len(results)} architectures of Transformers {transformers.__version__}, "
        f"{len(results) - counts['unbuilt']} build from a tiny config and train on the CPU. On the "
        f"simulator, **{counts['clean'] + counts['reads']} train with the CPU's loss, and "
        f"{counts['clean']} of them with no host read.**\n\n"
        f"{table(['Finding', 'Architectures'], findings)}"
        f"\n\nNot measured, as the shrunken config does not build or train on the CPU: {unbuilt}."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these, and write nothing")
    names = parser.parse_args().names
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
        results = []
        for result in pool.imap(examine, names or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)):
            print(*result, flush=True)
            results.append(result)
    if not names:
        publish("architectures", summary(results))
