"""Faults are planted on the lines that end in `# fault: KIND`, and must be found just there."""

import json
import re
from pathlib import Path

import pytest

from optimum_gaudi_ext.cli.main import main
from optimum_gaudi_ext.cli.rehearse import padding
from optimum_gaudi_ext.cli.rehearse.findings import find, graphs_keep_growing
from optimum_gaudi_ext.cli.rehearse.record import Record, SourceLine, Step
from optimum_gaudi_ext.simulator import Counts
from tests.cli.train_jobs import rehearse_here
from tests.support.processes import NO_EXTRAS, gaudi_ext, script

LAZY = {"PT_HPU_LAZY_MODE": "1"}


def rehearse(*words, env=None, **options):
    options["env"] = NO_EXTRAS | (env or {})
    result = gaudi_ext("rehearse", "--report", "report.json", *words, **options)
    return json.loads(Path("report.json").read_text()), result


def rehearse_in_this_process(*words):
    status, printed = rehearse_here("--report", "report.json", *words)
    assert status == 0
    return json.loads(Path("report.json").read_text()), printed


def planted(*files):
    return sorted(
        (file, number, kind)
        for file in files
        for number, line in enumerate(Path(file).read_text().splitlines(), 1)
        for kinds in re.findall(r"# fault: (.+)", line)
        for kind in kinds.split()
    )


def found(report):
    assert all(finding["fix"] and finding["message"] for finding in report["findings"])
    return sorted((one["file"], one["line"], one["kind"]) for one in report["findings"])


NETWORK = """
    import torch

    class Spy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, hidden):
            return hidden.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad if grad.isfinite().all() else grad * 0  # fault: host_read

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = torch.nn.Embedding(9, 4)

        def forward(self, ids, attention_mask):
            hidden = Spy.apply(self.embed(ids))  # fault: new_graphs
            return hidden[attention_mask.bool()].mean()  # fault: dynamic_shape
"""
FAULTY_LOOP = """
    import os, torch
    from network import Network

    torch.cuda.empty_cache()  # fault: cuda_call
    model = Network().to("hpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(1000):
        ids = torch.ones(2, 8 + step, dtype=torch.long)
        mask = (torch.arange(8 + step) < 3).expand(2, -1)
        with torch.autocast("cuda"):  # fault: cuda_call
            loss = model(ids.to("hpu"), mask.to("hpu"))  # fault: padding
        loss.backward()  # fault: dynamic_shape
        optimizer.step()
        print(loss.item())  # fault: host_read
        loss.cpu()  # fault: host_read
        os.chdir("/")
        torch.hpu.synchronize()  # fault: host_read
        if step % 5 == 0:
            loss.nonzero().tolist()
"""


@pytest.mark.parametrize("env", [LAZY, {}])
def test_faults_in_a_plain_loop_are_found_on_their_lines(env):
    files = script(FAULTY_LOOP), script(NETWORK, "network.py")
    report, result = rehearse("--steps", 12, files[0], env=env)
    assert found(report) == planted(*files)
    (rank,) = report["ranks"]
    assert (rank["ending"], rank["steps"], rank["graphs_keep_growing"]) == ("stopped", 12, True)
    assert rank["padding_share"] == pytest.approx(1 - 3 * 12 / sum(range(8, 20)))
    assert rank["host_reads_per_step"] == pytest.approx(6 + 2 * 3 / 11)
    assert len(result.stdout.split()) == 11
    assert "script.py:15: host_read: A value is read" in result.stderr
    assert "    print(loss.item())" in result.stderr


CLEAN_LOOP = """
    import torch, habana_frameworks.torch.core

    model = torch.nn.Sequential(torch.nn.Embedding(9, 4, padding_idx=0), torch.nn.Linear(4, 1))
    model.to("hpu")
    optimizers = [torch.optim.AdamW(layer.parameters()) for layer in model]
    total, scripted = torch.zeros((), device="hpu"), torch.jit.script(torch.nn.Identity())
    for step in range(12):
        with torch.autocast("hpu", torch.bfloat16):
            loss = model.train()(torch.tensor([[1, 2, 3, 0]]).to("hpu")).mean()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()  # fault: uncut_graph
            optimizer.zero_grad()
        total += scripted(loss.detach())
        if step % 5 == 0:
            print(total.item())
        EVERY_STEP
"""
EVALUATE_AND_SAVE = (
    "torch.save(model.state_dict(), 'model.pt'); model.eval(); "
    "torch.no_grad()(model)(torch.ones(1, 1 + step, dtype=torch.long).to('hpu')).sum().item()"
)


@pytest.mark.simulated
def test_a_clean_loop_may_log_evaluate_and_save():
    report, printed = rehearse_in_this_process(
        script(CLEAN_LOOP.replace("EVERY_STEP", EVALUATE_AND_SAVE))
    )
    assert report["findings"] == []
    (rank,) = report["ranks"]
    assert (rank["ending"], rank["steps"], rank["padding_share"]) == ("finished", 12, 0.25)
    assert rank["graphs_keep_growing"] is False
    assert printed.endswith("No findings.\n")


@pytest.mark.simulated(env=LAZY)
def test_a_lazy_loop_that_never_cuts_its_graph():
    report, _ = rehearse_in_this_process(script(CLEAN_LOOP.replace("EVERY_STEP", "")))
    assert found(report) == planted("script.py")


def test_a_cuda_script_gets_findings_after_its_traceback():
    code = """
        import torch
        device = "cuda" if torch.cuda.is_available() else "cpu"  # fault: cuda_call
        scaler = torch.cuda.amp.GradScaler()  # fault: cuda_call
        model = torch.nn.Linear(1, 1).to(device)
        model(torch.ones(1)).backward()
        torch.optim.SGD(model.parameters()).step()  # fault: not_on_device
        model.cuda()  # fault: cuda_call
    """
    report, result = rehearse(script(code), status=1, env={"PT_HPU_AUTOLOAD": "1"})
    assert found(report) == planted("script.py")
    assert report["ranks"][0]["ending"] == "failed"
    traceback = result.stderr.index(f'call last):\n  File "{Path.cwd()}/script.py", line 8')
    assert traceback < result.stderr.index("script.py:8: cuda_call: This asks for the device")


TRAINER = """
    import sys
    from tests.support import tiny
    from optimum_gaudi_ext import GaudiTrainer

    flags = {"logging_steps": 1, "eval_strategy": "steps", "eval_steps": 1, "max_steps": 12}
    flags |= {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
    flags |= {"gradient_accumulation_steps": 2, "gradient_checkpointing": True}
    tiny.trainer(tiny.model("llama"), **flags, **eval(sys.argv[1])).train()
"""


@pytest.mark.parametrize(
    "flags",
    [
        {"use_lazy_mode": True},
        {"bf16": True},
        pytest.param(
            {"torch_compile": True},
            marks=pytest.mark.long(reason="compiles a model twice, under the recorder"),
        ),
    ],
    ids=str,
)
@pytest.mark.simulated
def test_a_trainer_that_logs_evaluates_and_saves_at_every_step_is_clean(flags):
    from tests.support import tiny

    report, printed = rehearse_in_this_process(script(TRAINER), flags)
    assert report["findings"] == []
    (rank,) = report["ranks"]
    assert (rank["steps"], rank["graphs_keep_growing"]) == (12, False)
    real = sum(int(record["attention_mask"].sum()) for record in tiny.records())
    assert rank["padding_share"] == pytest.approx(1 - real / (32 * 12))
    assert "global hooks" not in printed


FAULTY_TRAINER = """
    import os
    from tests.support import tiny
    from optimum_gaudi_ext import GaudiTrainer

    class Own(GaudiTrainer):
        def compute_loss(self, model, inputs, **options):
            loss = model(**inputs).loss  # fault: new_graphs
            if os.environ["RANK"] == "1":
                float(loss.detach())  # fault: host_read
            return loss

    options = {**tiny.causal_options(), "train_dataset": tiny.uneven_records(99, longest=60)}
    flags = {"max_steps": 99, "per_device_train_batch_size": 1, "use_lazy_mode": True}
    tiny.trainer(None, Own, options, **flags).train()
"""


@pytest.mark.long(reason="each of two fresh interpreters imports Transformers")
def test_each_card_is_judged():
    report, _ = rehearse("--cards", 2, "--steps", 14, script(FAULTY_TRAINER))
    assert [(rank["rank"], rank["steps"]) for rank in report["ranks"]] == [(0, 14), (1, 14)]
    assert [(one["kind"], one["ranks"]) for one in report["findings"]] == [
        ("new_graphs", [0, 1]),
        ("host_read", [1]),
    ]
    assert found(report) == planted("script.py")


def test_an_accelerate_loop_on_two_cards():
    code = """
        import torch
        from accelerate import Accelerator

        accelerator = Accelerator()
        model = torch.nn.Linear(2, 1)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
        while True:
            with accelerator.accumulate(model):
                loss = model(torch.ones(2, device=accelerator.device)).sum()
                accelerator.backward(loss)
                optimizer.step()
            if accelerator.process_index == 1:
                print(loss)  # fault: host_read
    """
    report, _ = rehearse("--cards=2", "--steps=4", script(code))
    assert found(report) == planted("script.py")
    assert report["findings"][0]["ranks"] == [1]
    first, second = (rank["host_reads_per_step"] for rank in report["ranks"])
    assert second >= first + 1


@pytest.mark.long(reason="a fresh interpreter imports Transformers")
def test_the_stock_trainers_reads_are_blamed_on_the_line_that_starts_it():
    code = "from tests.support import tiny\ntiny.stock_trainer(logging_steps=9).train()"
    report, _ = rehearse("--unpatched", script(code))
    assert {(one["file"], one["line"], one["kind"]) for one in report["findings"]} == {
        ("script.py", 2, "host_read"),
        ("script.py", 2, "cpu_operator"),  # Torch's fused AdamW.
    }
    assert any(one["inside"].startswith("transformers.trainer.") for one in report["findings"])
    assert all("GaudiTrainer" in one["fix"] for one in report["findings"])


@pytest.mark.simulated
def test_train_is_clean():
    from tests.support import tiny

    Path("data.txt").write_text("".join(f"some text {n}\n" * (n % 7) for n in range(400)))
    job = ["train", "--model", tiny.save_language_model("tiny"), "--data", "data.txt"]
    report, _ = rehearse_in_this_process("--steps", 24, *job, "--max_length", 32, "--use_lazy_mode")
    assert report["findings"] == []
    assert report["ranks"][0]["steps"] == 24
    assert report["ranks"][0]["padding_share"] < 0.2


def test_padding_in_packed_rows():
    import torch

    positions = torch.tensor([[0, 1, 2, 0, 1, 2], [0, 1, 2, 0, 0, 0]])
    assert padding.packed({"position_ids": positions}) == (3, 12)


@pytest.mark.parametrize(
    ("steps", "compiling", "growing", "reported"),
    [
        (6, range(7), None, False),
        (8, range(9), True, True),
        (20, [1, 2, 3, 5, 11, 12, 17], False, False),  # Buckets, a log and a short batch.
        (40, range(0, 41, 3), True, True),
        (200, range(20), False, False),
        (200, range(60), False, True),
    ],
)
def test_when_graphs_count_as_growing(steps, compiling, growing, reported):
    place, counts = SourceLine("a.py", 1), Counts(operators=1)
    history = [Step(place, counts, place if n in compiling else None) for n in range(1, steps + 1)]
    assert graphs_keep_growing(Record(steps=history)) is growing
    assert [one.kind for one in find(Record(steps=history))] == ["new_graphs"] * reported


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--steps 0", "--steps must be 1 or more"),
        ("--cards -1", "--cards must be 1 or more"),
        ("--cards 9", "more than the 8"),
        ("--report nowhere/report.json", "no file that can be written"),
        ("--report .", "no file that can be written"),
        ("--report script.py", "would overwrite a script"),
    ],
)
def test_bad_options_are_refused_before_the_job_starts(words, message, capsys):
    assert main(["rehearse", *words.split(), script("open('ran', 'w')")]) == 2
    assert message in capsys.readouterr().err
    assert not Path("ran").exists()


def test_the_jobs_flags_and_status_are_its_own():
    job = script("import sys; print(sys.argv[1:]); sys.exit(7)")
    report, result = rehearse(job, "--steps", 3, status=7, env={"PT_HPU_AUTOLOAD": "1"})
    assert result.stdout == "['--steps', '3']\n"
    assert "--steps goes to the job" in result.stderr
    assert "Nothing ran" in result.stderr
    assert report["ranks"][0]["ending"] == "failed"


@pytest.mark.simulated
def test_a_gaudi_accelerator_loop_has_only_the_fault_that_was_planted():
    code = """
        from optimum_gaudi_ext import GaudiAccelerator
        import torch
        from tests.support import tiny

        accelerator = GaudiAccelerator(use_lazy_mode=True, gradient_accumulation_steps=2)
        model = tiny.model("llama")
        rows = torch.utils.data.DataLoader(tiny.records(200), batch_size=2)
        optimizer = torch.optim.AdamW(model.parameters())
        model, optimizer, rows = accelerator.prepare(model, optimizer, rows)
        for number, batch in enumerate(rows):
            with accelerator.accumulate(model):
                loss = model(**batch).loss
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    float(accelerator.clip_grad_norm_(model.parameters(), 1))  # fault: host_read
                optimizer.step()
                optimizer.zero_grad()
            if number % 20 == 0:
                print(loss.item())
    """
    report, _ = rehearse_in_this_process("--steps", 14, script(code))
    assert found(report) == planted("script.py")
    assert (report["ranks"][0]["steps"], report["ranks"][0]["mode"]) == (14, "lazy")


ON_THE_CPU = """
    import torch, habana_frameworks.torch.core

    x = torch.eye(3, device="hpu")
    torch.histc(x)  # fault: cpu_operator
    torch.histc(x)  # fault: cpu_operator
    torch.linalg.solve_triangular(x, x, upper=True)  # fault: cpu_operator
    x.cumsum(0).topk(1), torch.nn.functional.cross_entropy(x, x)
"""


@pytest.mark.simulated
def test_each_line_whose_operator_a_card_would_hand_to_the_cpu():
    report, printed = rehearse_in_this_process(script(ON_THE_CPU))
    assert found(report) == planted("script.py")
    assert "would hand histc to the CPU" in printed


UNEVEN = """
    import sys, transformers, warnings
    from tests.support import architectures, tiny

    options = {**tiny.causal_options(), "train_dataset": tiny.uneven_records(99, longest=60)}
    flags = {"max_steps": 12, "per_device_train_batch_size": 1, "use_lazy_mode": True}
    model = tiny.model()
    warnings.filterwarnings("ignore", "Training has met")
    exec(sys.argv[1])
    tiny.trainer(model, options=options, **flags).train()
"""
QUESTIONS = """
model = transformers.GPT2ForQuestionAnswering(model.config)
options["data_collator"] = transformers.default_data_collator
for record in options["train_dataset"]:
    record.update(start_positions=0, end_positions=1, attention_mask=[1] * len(record["input_ids"]))
"""
EXPERTS = """
model = architectures.build("mixtral", num_hidden_layers=1)
flags.update(shape_buckets=1, skip_replacements=["static_experts"])
"""


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("change", "advice", "others"),
    [
        ("", "Pass --shape_buckets", []),
        (QUESTIONS, "The model's input changes its shape (input_ids", []),
        (EXPERTS, "Each dynamic_shape finding", ["dynamic_shape"]),
    ],
    ids=["buckets help", "they are refused", "they are on"],
)
def test_buckets_are_advised_only_where_they_help(change, advice, others):
    report, _ = rehearse_in_this_process(script(UNEVEN), change)
    graphs, *rest = report["findings"]
    assert graphs["fix"].startswith(advice)
    assert ("--shape_buckets" in json.dumps(report)) == (not change)
    assert [finding["kind"] for finding in rest] == others


def test_a_rehearsals_report_does_not_replace_the_data(capsys):
    Path("data.json").write_text('{"text": "mine"}')
    assert main(["rehearse", "--report", "data.json", "train", "--data", "data.json"]) == 2
    assert "no report" in capsys.readouterr().err
    assert Path("data.json").read_text() == '{"text": "mine"}'
