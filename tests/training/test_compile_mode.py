import logging
import os
import pickle
import warnings
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
from accelerate.utils import TorchDynamoPlugin
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch._dynamo.utils import counters

from optimum_gaudi_ext import GaudiAccelerator, GaudiError, GaudiTrainer, GaudiWarning
from optimum_gaudi_ext.simulator import read_counts
from tests.support import architectures, jobs, tiny
from tests.support.counting import breaks, compiled_share

COMPILE = {"torch_compile": True, **tiny.SGD}


@pytest.mark.hpu
@pytest.mark.parametrize("flag", ["use_regional_compilation", "use_compiled_autograd"])
def test_results_and_saved_names_are_those_of_an_uncompiled_run(flag):
    trainer = tiny.trainer(llama(), **COMPILE, **{flag: True}, save_strategy="steps")
    found = tiny.outcome(trainer)
    if flag == "use_compiled_autograd":
        assert counters["compiled_autograd"]["captures"] > 0
    else:
        blocks = trainer.model_wrapped.model.layers
        assert all(isinstance(block, torch._dynamo.OptimizedModule) for block in blocks)
    assert counters["stats"]["unique_graphs"] > 0
    expected = tiny.on_cpu(llama(), **tiny.SGD)
    tiny.assert_same(found, expected, tolerance=1e-5)
    assert load_file("out/checkpoint-4/model.safetensors").keys() == expected["weights"].keys()


@pytest.mark.hpu
@pytest.mark.parametrize(("steps", "compiles"), [(1, False), (2, True)])
def test_the_first_micro_batch_can_run_uncompiled(steps, compiles):
    flags = {"compile_from_sec_iteration": True, "max_steps": steps}
    tiny.trainer(Regression(), **COMPILE, **flags).train()
    assert bool(counters["stats"]["unique_graphs"]) == compiles


class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, values):
        return {"loss": (values * self.weight).sum()}


@pytest.mark.hpu
@pytest.mark.parametrize(("dynamic", "graphs"), [(True, 1), (False, 4), (None, 2)])
def test_compile_dynamic(dynamic, graphs):
    options = {"train_dataset": [{"values": [1.0] * length} for length in (2, 3, 4, 5)]}
    flags = {"compile_dynamic": dynamic, "per_device_train_batch_size": 1}
    tiny.trainer(Scale(), options=options, **COMPILE, **flags).train()
    assert counters["stats"]["unique_graphs"] == graphs


def llama(layers=1, **settings):
    return architectures.build("llama", num_hidden_layers=layers, **settings)


@pytest.mark.simulated
def test_each_bucket_is_one_static_graph_in_training_and_in_evaluation():
    flags = {"bf16": True, "shape_buckets": 2, "gradient_accumulation_steps": 2, "max_steps": 6}
    trainer = tiny.trainer(llama(), options=tiny.causal_options(), **COMPILE, **flags)
    shapes = {batch["input_ids"].shape for batch in trainer.get_train_dataloader()}
    before, seen = read_counts(), []
    with compiler(lambda graph: seen.append(str(graph.print_readable(False)))):
        trainer.train()
    assert not breaks()
    assert compiled_share(before) > 0.6
    assert len(shapes) == len(seen) == 2
    assert not any("Sym(" in graph for graph in seen)
    before = read_counts()
    for _ in range(2):
        trainer.evaluate(tiny.uneven_records(3))
    assert read_counts().compiled_graphs == before.compiled_graphs + 1
    assert compiled_share(before) > 0.6


@pytest.mark.simulated
def test_regional_graphs_do_not_grow_with_depth():
    graphs, flags = [], {"use_regional_compilation": True, "gradient_checkpointing": True}
    for layers in (2, 6):
        torch.compiler.reset()
        model = get_peft_model(llama(layers), LoraConfig(task_type="CAUSAL_LM"))
        trainer, before = tiny.trainer(model, **COMPILE, **flags, bf16=True), read_counts()
        trainer.model.eval()
        trainer.train()
        graphs.append(read_counts().compiled_graphs - before.compiled_graphs)
    assert not breaks()
    assert graphs[0] == graphs[1]
    assert compiled_share(before) > 0.85
    assert trainer.model.training, "TRL's trainers tell training from evaluation by this"


@pytest.mark.simulated
def test_a_loops_blocks_share_a_graph_unless_one_has_a_hook():
    plugin = TorchDynamoPlugin(backend="hpu_backend", use_regional_compilation=True)
    accelerator = GaudiAccelerator(dynamo_plugin=plugin, skip_replacements=tiny.KERNELS)
    model, tokens = accelerator.prepare(llama(6)), torch.ones(2, 8).long().to("hpu")
    plain = model(input_ids=tokens, labels=tokens).loss
    assert read_counts().compiled_graphs <= 5  # The embeddings, angles, block, norm and head.
    model.model.layers[3].mlp.register_forward_hook(lambda _, __, output: 99 * output)
    assert model(input_ids=tokens, labels=tokens).loss != plain


@pytest.mark.hpu
def test_recomputation_draws_the_same_dropout():
    flags = {**COMPILE, "max_steps": 2, "skip_replacements": tiny.KERNELS[1:]}
    tiny.arguments(**flags)
    outcomes = [
        tiny.outcome(tiny.trainer(llama(attention_dropout=0.5), **flags, gradient_checkpointing=on))
        for on in (False, True)
    ]
    tiny.assert_same(*outcomes, tolerance=1e-6)
    assert not breaks()


@pytest.mark.simulated
def test_a_classifier_compiles_once():
    flags = {**COMPILE, "shape_buckets": 1, "skip_replacements": tiny.KERNELS, "max_steps": 2}
    (trainer := jobs.trainer("classes", **flags)).train()
    assert read_counts().compiled_graphs == 1
    assert trainer.model.config.problem_type == "single_label_classification"


@pytest.mark.hpu
def test_a_mask_that_the_users_hook_changes_is_applied():
    def hiding(model):
        def hide(_, positional, call):
            mask = call["attention_mask"]
            return positional, {
                **call,
                "attention_mask": mask
                * (call["input_ids"] % 3 > 0).index_fill(1, mask.new_zeros(1), True),
            }

        model.register_forward_pre_hook(hide, with_kwargs=True)
        return model

    flags = {**COMPILE, "skip_replacements": tiny.KERNELS[1:]}
    found = tiny.outcome(tiny.trainer(hiding(llama(initializer_range=0.2)), **flags))
    tiny.assert_same(found, tiny.on_cpu(hiding(llama(initializer_range=0.2)), **tiny.SGD), 1e-4)


@pytest.mark.hpu
def test_earlier_models_do_not_count_towards_the_limit():
    options = {"model_init": Regression, "train_dataset": tiny.records()}
    flags = {"bf16": True, "cache_size_limit": 1, "max_steps": 1}
    for _ in range(2):
        trainer = GaudiTrainer(args=tiny.arguments(**COMPILE, **flags), **options)
        for _ in range(2):
            trainer.create_accelerator_and_postprocess()  # As each trial of a search does.
            trainer.train()
    assert not breaks()


@pytest.mark.hpu
def test_reaching_the_recompile_limit_warns_once_even_if_logs_are_off():
    logging.disable(logging.WARNING)
    options = {"train_dataset": [{"values": [1.0] * length} for length in range(2, 8)]}
    flags = {"compile_dynamic": False, "per_device_train_batch_size": 1, "max_steps": 6}
    with pytest.warns(GaudiWarning, match="compiled 2 times.*--shape_buckets") as heard:
        tiny.trainer(Scale(), options=options, **COMPILE, **flags, cache_size_limit=2).train()
    assert len(tiny.our_warnings(heard)) == 1
    assert counters["stats"]["unique_graphs"] == 2
    flags["max_steps"], options["train_dataset"] = 12, [{"values": [1.0] * n} for n in range(2, 14)]
    torch.compiler.reset()
    torch._dynamo.config.recompile_limit = 8  # Torch's own, which a dozen buckets would pass.
    with mock.patch("optimum_gaudi_ext.training.metrics.shapes.report"):
        tiny.trainer(Scale(), options=options, **COMPILE, **flags).train()
    assert counters["stats"]["unique_graphs"] == 2 + 12


@contextmanager
def compiler(look):
    """Shows `look` each graph that dynamo hands to a backend."""
    stock = torch._dynamo.output_graph.OutputGraph.call_user_compiler

    def call(self, graph, *inputs):
        look(graph)
        return stock(self, graph, *inputs)

    with mock.patch.object(torch._dynamo.output_graph.OutputGraph, "call_user_compiler", call):
        yield


def failing(which="forward"):
    """The simulated compiler refuses each graph of that pass."""
    from habana_frameworks.torch import _compiler

    right = _compiler._runnable

    def runnable(graph, *given, **named):
        is_backward = any(node.name.startswith("tangents") for node in graph.graph.nodes)
        if is_backward == (which == "backward"):
            raise RuntimeError("synGraphCompile failed")
        return right(graph, *given, **named)

    return mock.patch.object(_compiler, "_runnable", runnable)


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(12, 1)

    def forward(self, input_ids):
        return {"loss": self.layer(input_ids / 64).square().mean()}


@pytest.fixture
def _one_process():
    Path("expected").write_bytes(pickle.dumps(tiny.on_cpu(Regression(), **tiny.SGD)))


@pytest.mark.simulated(ranks=2)
@pytest.mark.usefixtures("_one_process")
def test_if_one_rank_fails_to_compile_all_go_on_in_eager_mode():
    rank = int(os.environ["RANK"])
    trainer = tiny.trainer(Regression(), **COMPILE, per_device_train_batch_size=2)
    with failing("backward") if rank else nullcontext(), warnings.catch_warnings(record=True) as w:
        warnings.simplefilter("always")
        found = tiny.outcome(trainer)
    tiny.assert_same(found, pickle.loads(Path("expected").read_bytes()), 1e-5)
    assert ["synGraphCompile" in text for text in tiny.our_warnings(w)] == [True] * (not rank)
    before = read_counts()
    trainer.train()
    assert read_counts().compiled_operators == before.compiled_operators
    assert trainer.gaudi_plan.mode == "eager"
    assert not torch._dynamo.config.suppress_errors, "the user's own compiling must fail aloud"


@pytest.mark.long(reason="dynamo tries each function of the model in turn")
@pytest.mark.simulated
def test_a_broken_compiler_costs_one_warning_no_kernel_and_nothing_of_the_next_run():
    tiny.arguments(**COMPILE)
    with failing(), pytest.warns(GaudiWarning, match="goes on in eager mode") as heard:
        found = tiny.outcome(trainer := tiny.trainer(llama(), **COMPILE))
    assert len(tiny.our_warnings(heard)) == 1
    assert "fused_attention" in [
        name for name, is_on, _ in trainer.gaudi_plan.replacements if is_on
    ]
    tiny.assert_same(found, tiny.on_cpu(llama(), **tiny.SGD), 1e-5)


@pytest.mark.simulated
@pytest.mark.parametrize("trains", [True, False])
def test_a_loop_falls_back_too_and_strict_refuses(trains):
    accelerator = GaudiAccelerator(torch_compile=True)
    model, tokens = accelerator.prepare(Regression()), torch.ones(2, 12).to("hpu")
    with failing(), pytest.warns(GaudiWarning, match="goes on in eager mode"):
        accelerator.backward(model(tokens)["loss"]) if trains else torch.no_grad()(model)(tokens)
    assert not torch._dynamo.config.suppress_errors
    assert accelerator.gaudi_plan.mode == "eager"
    with failing(), pytest.raises(GaudiError, match="failed to compile"):
        tiny.trainer(Regression(), **COMPILE, gaudi_strict=True).train()
    before = read_counts()
    tiny.trainer(Regression(), **COMPILE).train()
    assert read_counts().compiled_operators > before.compiled_operators


FOUR_COMPILATIONS = pytest.mark.long(reason="two ranks compile, to train and to evaluate")


@pytest.fixture
def _one_llama():
    stock = tiny.stock_trainer(llama(2), use_cpu=True, **tiny.SGD)
    results = tiny.outcome(stock), stock.evaluate()["eval_loss"]
    Path("expected").write_bytes(pickle.dumps(results))


@pytest.mark.simulated(ranks=2)
@pytest.mark.usefixtures("_one_llama")
@pytest.mark.parametrize(
    "flags",
    [
        pytest.param({"fsdp": True, "fsdp_config": {"version": 2}}, marks=pytest.mark.compat),
        pytest.param({"fsdp": True, "fsdp_config": {"version": 1}}, marks=FOUR_COMPILATIONS),
        pytest.param({"use_regional_compilation": True}, marks=FOUR_COMPILATIONS),
    ],
    ids=str,
)
def test_two_ranks_compile_and_learn_what_one_does(flags):
    flags = {**flags, "per_device_train_batch_size": 2, "per_device_eval_batch_size": 2}
    flags["gradient_checkpointing"] = True
    trainer = tiny.trainer(llama(2), **COMPILE, **flags)
    found = tiny.outcome(trainer), trainer.evaluate()["eval_loss"]
    tiny.assert_same(found, pickle.loads(Path("expected").read_bytes()), 1e-4)
    assert not breaks() or flags.get("fsdp_config") == {"version": 1}  # Its wrappers are Python.
    assert trainer.gaudi_plan.mode == "compile"
