"""`rehearse` in compile mode. Faults are planted as in test_rehearse.py.

These also stand for the contract with dynamo: each name in rehearse/dynamo.py shows in a finding.
"""

import re

import pytest

from tests.cli.test_rehearse import found, planted, rehearse, rehearse_in_this_process
from tests.support.processes import script

# A line's `# fixed:` comment is what its finding advises.
MODELS = """
    import logging, time, torch, habana_frameworks.torch

    def prints(self, x, step):
        print(end="")  # fault: graph_break # fixed: torch.compiler.is_compiling() or print()
        return x * self.weight

    def formats(self, x, step):
        x = x * self.weight
        print(end=f"{x[0]:.1f}")  # fault: graph_break host_read # fixed: pass
        x = x * self.weight
        print(end=f"{x[1]:.1f}")  # fault: graph_break host_read # fixed: pass
        return x

    def logs(self, x, step):
        for _ in range(2):
            LOG.info("here")  # fault: graph_break # fixed: pass
            x = x * self.weight
        return x

    def times(self, x, step):
        x = x + time.time()  # fault: graph_break recompilation recompile_limit # fixed: pass
        return x * self.weight

    def reads(self, x, step):
        self.sum = x.sum().item()  # fault: graph_break host_read # fixed: self.sum = x.sum()
        return x * self.weight

    def branches(self, x, step):
        x = x if x[0] > 0 else -x  # fault: graph_break host_read # fixed: x = x.where(x[0] > 0, -x)
        return x * self.weight

    def counts(self, x, step):
        self.calls += 1  # fault: recompilation recompile_limit # fixed: self.count += 1
        return x * self.weight

    def hooked(self, x, step):
        return self.inner(x) * self.weight

    def hook(module, inputs, y):
        SEEN.append(y.detach())  # fault: recompilation recompile_limit # fixed: module.y = y + 0

    def scales(self, x, step):
        return x * self.weight / step  # fault: recompilation # fixed: return x * self.weight / STEP

    def strays(self, x, step):
        fast = torch.cuda.is_available()  # fault: cuda_call # fixed: fast = False
        bins = torch.histc(x, 4)  # fault: cpu_operator # fixed: bins = x
        return bins * self.weight * (1 + fast)

    def build(forward):
        model = type("Model", (torch.nn.Module,), {"forward": forward})()
        model.weight, model.calls = torch.nn.Parameter(torch.ones(4)), 0
        model.register_buffer("count", torch.zeros(()))
        model.inner = torch.nn.Identity()
        model.inner.register_forward_hook(hook)
        return torch.compile(model.to("hpu"), backend="hpu_backend", dynamic=False)

    LOG, SEEN, torch._dynamo.config.recompile_limit = logging.getLogger(), [], 2
    models = [*map(build, (prints, formats, logs, times, reads, branches))]
    models += map(build, (counts, hooked, scales, strays))
    optimizer = torch.optim.SGD([model.weight for model in models])
    for step in range(1, 5):
        x, STEP = torch.ones(4).to("hpu"), torch.tensor(step).to("hpu")
        for model in models:
            model(x, min(step, 2) * 0.5).sum().backward()
        optimizer.step()
"""


@pytest.mark.simulated
def test_each_break_and_recompilation_has_its_line_and_its_cause():
    report, printed = rehearse_in_this_process(script(re.sub(" # fixed: .*", "", MODELS)))
    assert found(report) == planted("script.py")
    for code, cause in {
        "print": "print() can't be compiled, so the graph breaks here.",
        "LOG": "Logging and warnings can't be compiled, so the graph breaks here, and dynamo leav",
        "x = x + time": "Dynamo can't compile time.time",
        "self.sum": "A tensor's value is read",
        "x = x if": "Python decides",
        "self.calls": "Compiled again once, in step 2, for a Python number that has changed",
        "SEEN": "Compiled again once, in step 2, for a Python list",
        "return x": "Compiled again once, in step 2, for a Python number",
    }.items():
        first = next(one for one in report["findings"] if one["code"].startswith(code))
        assert first["message"].startswith(cause)
    (rank,) = report["ranks"]
    assert (rank["mode"], len(rank["graph_breaks"]), len(rank["recompilations"])) == (
        "compile",
        7,
        4,
    )
    assert "4 optimizer steps, in compile mode" in printed
    assert "recompile limit was reached in step 3" in printed


@pytest.mark.simulated
def test_the_fixes_work():
    fixed = re.sub(r"(?m)^( +).* # fixed: ", r"\1", MODELS)
    report, printed = rehearse_in_this_process(script(fixed))
    (rank,) = report["ranks"]
    assert (report["findings"], rank["graph_breaks"], rank["recompilations"]) == ([], [], [])
    assert rank["compiled_graphs"] == 10
    assert 0 < rank["compiled_share"] < 1  # The loss and the optimizer are outside.
    assert f"Compiled share       {rank['compiled_share']:.0%}" in printed


LOOP = """
    import sys, torch, habana_frameworks.torch
    from torch._dynamo import config

    class Block(torch.nn.Module):
        def __init__(self, depth):
            super().__init__()
            self.weight, self.depth = torch.nn.Parameter(torch.ones(1)), depth

        def forward(self, x):  # frame
            return x * self.weight / self.depth  # block

    def fail(graph, inputs):
        raise ValueError("no such kernel")

    def compiled(model, backend="hpu_backend", dynamic=False):
        return torch.compile(model, backend=backend, dynamic=dynamic)  # asked

    model, lengths = Block(1).to("hpu"), [4] * 8
    exec(sys.argv[1])
    optimizer = torch.optim.SGD(model.parameters())
    for length in lengths:
        model.train()(torch.ones(length).to("hpu").requires_grad_()).sum().backward()  # call
        optimizer.step()
        with torch.no_grad():
            model.eval()(torch.ones(4).to("hpu")).sum().item()
"""
BLOCKS = "model = torch.nn.Sequential(*map(Block, {})).to('hpu'); "
IN_PLACE = "[block.compile(backend='hpu_backend', dynamic=False) for block in model]"


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("change", "faults", "graphs", "words"),
    [
        ("model = compiled(model); lengths = [4, 8, 4, 3] * 2", [], 4, "2 at script.py:23: Comp"),
        (
            "model = compiled(model, dynamic=None); lengths = range(2, 8)",
            [("recompilation", "call")],
            3,
            "Pad it to a few shapes",
        ),
        (BLOCKS.format([1, 1, 1]) + IN_PLACE, [], 2, "training and evaluation"),
        (BLOCKS.format([1, 2]) + IN_PLACE, [("recompilation", "block")], 4, "block to block"),
        ("compiled(model)", [("not_compiled", "asked")], 0, "Call what torch.compile"),
        ("model = compiled(model, 'eager')", [("not_compiled", "asked")], 0, '"hpu_backend"'),
        (
            "model = compiled(model, fail); config.suppress_errors = True",
            [("compile_failure", "frame")],
            0,
            "ValueError: no such kernel",
        ),
    ],
    ids=["buckets", "any shape", "blocks", "numbered", "unused", "no backend", "failure"],
)
def test_what_is_expected_and_what_is_not(change, faults, graphs, words):
    report, printed = rehearse_in_this_process(script(LOOP), change)
    assert marks(report) == faults
    (rank,) = report["ranks"]
    assert (rank["mode"], rank["compiled_graphs"]) == ("compile", graphs)
    assert all(one["fix"] and one["line"] for one in rank["recompilations"])
    assert words in printed


@pytest.mark.simulated
def test_a_torch_whose_compiler_cannot_be_followed_still_runs_and_says_so():
    import torch._dynamo

    tracer = torch._dynamo.symbolic_convert.InstructionTranslatorBase
    tracer.log_graph_break = lambda self, other_arguments: None
    report, printed = rehearse_in_this_process(script(LOOP), "model = compiled(model)")
    (rank,) = report["ranks"]
    assert (rank["mode"], rank["compiled_graphs"], rank["graph_breaks"]) == ("compile", 2, None)
    assert "NOT SEEN" in printed


@pytest.mark.long(reason="a fresh interpreter imports dynamo, and compiles an optimizer's step")
def test_a_loop_whose_whole_step_is_compiled():
    code = """
        import torch
        model = torch.nn.Linear(4, 1).to("hpu")
        optimizer = torch.optim.AdamW(model.parameters())

        @torch.compile(backend="hpu_backend")
        def step(batch):
            loss = model(batch["rows"]).sum()
            if loss > 1e9:  # fault: host_read graph_break
                return
            loss.backward()  # fault: graph_break
            optimizer.step()

        for _ in range(9):
            rows = torch.eye(4).to("hpu")
            step({"rows": rows, "attention_mask": rows})  # fault: padding
    """
    report, _ = rehearse("--steps", 5, script(code))
    (rank,) = report["ranks"]
    assert (rank["steps"], rank["mode"], rank["padding_share"]) == (5, "compile", 0.75)
    assert found(report) == planted("script.py")


TRAINER = """
    import sys
    from tests.support import tiny

    def noisy(module, inputs):
        print(end="")  # noisy

    flags = {"torch_compile": True, "bf16": True, "max_steps": 8, "logging_steps": 4}
    flags |= {"eval_strategy": "steps", "eval_steps": 4, "gradient_accumulation_steps": 2}
    options = {}
    tiny.arguments(**flags)
    model = tiny.model("llama")
    exec(sys.argv[1])
    tiny.trainer(model, options=options, **flags).train()  # train
"""
UNEVEN = "options = tiny.causal_options(count=99); "
NOISY = "[layer.mlp.register_forward_pre_hook(noisy) for layer in model.model.layers]; "
REGIONAL = "flags.update(use_regional_compilation=True); "


def marks(report):
    return [(one["kind"], one["code"].split()[-1]) for one in report["findings"]]


@pytest.mark.long(reason="compiles a model several times, under the recorder")
@pytest.mark.simulated
@pytest.mark.parametrize(
    ("change", "faults", "words"),
    [
        (UNEVEN + "flags.update(shape_buckets=2)", [], "Graph breaks         0"),
        (REGIONAL + "flags.update(gradient_checkpointing=True)", [], "Graph breaks         0"),
        (NOISY, [("graph_break", "noisy")], "print() can't be compiled"),
        (NOISY + REGIONAL, [("graph_break", "noisy")], "print() can't be compiled"),
        (
            UNEVEN + "flags.update(max_steps=4, eval_strategy='no', per_device_train_batch_size=1)",
            [("recompilation", "train")],
            "Fix: Pass --shape_buckets",
        ),
    ],
    ids=["buckets", "regional", "print", "regional print", "no buckets"],
)
def test_a_trainer(change, faults, words):
    report, printed = rehearse_in_this_process(script(TRAINER), change)
    assert marks(report) == faults
    assert report["ranks"][0]["mode"] == "compile"
    assert words in printed


@pytest.mark.long(reason="each of two fresh interpreters compiles a model")
@pytest.mark.parametrize("engine", ["", "flags.update(fsdp=True); "], ids=["DDP", "FSDP"])
def test_on_two_cards_only_the_jobs_own_break_is_a_finding(engine):
    on_one = f"__import__('os').environ['RANK'] == '1' and {NOISY}"
    report, _ = rehearse("--cards", 2, script(TRAINER), engine + on_one + "flags['max_steps'] = 4")
    assert marks(report) == [("graph_break", "noisy")]
    assert report["findings"][0]["ranks"] == [1]
    assert report["ranks"][0]["compiled_graphs"]


@pytest.mark.simulated
def test_ddps_own_breaks_are_listed_and_are_no_findings():
    change = (
        "torch.distributed.init_process_group('hccl', 'file://' + __import__('os').getcwd() + '/s',"
        " rank=0, world_size=1); model = compiled(torch.nn.parallel.DistributedDataParallel(model))"
    )
    report, _ = rehearse_in_this_process(script(LOOP), change)
    assert report["findings"] == []
    assert report["ranks"][0]["graph_breaks"]
