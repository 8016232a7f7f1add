"""One script under each launcher."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from optimum_gaudi_ext.cli.main import main
from tests.support import jobs
from tests.support.processes import NO_EXTRAS, environment, free_port, gaudi_ext, script

pytestmark = pytest.mark.compat
THREE_IMPORTS = pytest.mark.long(reason="the launcher and each rank import torch anew")
JOB = """
    from optimum_gaudi_ext import GaudiTrainer
    from tests.support import jobs
    trainer = jobs.trainer("llama", use_habana=True, use_lazy_mode=True, **{
        f"per_device_{use}_batch_size": 2 for use in ("train", "eval")
    })
    jobs.assert_like_one_process(jobs.results(trainer))
    open(f"rank-{trainer.args.process_index}-{trainer.args.device.type}", "w").close()
"""
BIN = Path(sys.executable).parent
AS_ROOT = " --allow-run-as-root" if os.geteuid() == 0 else ""
LAUNCHERS = {
    "gaudi-ext": "{bin}/gaudi-ext run --cards 2",
    "torchrun": "{bin}/torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}",
    "mpirun": "mpirun -n 2 --oversubscribe --mca btl self,vader --mca oob_tcp_if_include lo"
    f"{AS_ROOT} {{bin}}/python",
    "deepspeed": "{bin}/deepspeed --num_gpus 2 --master_addr 127.0.0.1 --master_port {port}",
    "accelerate": "{bin}/accelerate launch --multi_gpu --num_processes 2 "
    "--main_process_port {port}",
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize("device", ["hpu", pytest.param("cpu", marks=THREE_IMPORTS)])
def test_the_same_script_equals_one_process(launcher, device):
    if launcher == "mpirun" and not shutil.which("mpirun") and not os.environ.get("CI"):
        pytest.skip("needs Open MPI")
    jobs.store_one_process("llama")
    port, extras = free_port(), {} if launcher == "deepspeed" else NO_EXTRAS
    command = LAUNCHERS[launcher].format(bin=BIN, port=port).split()
    result = subprocess.run(
        [*command, script(JOB)],
        env=environment(device == "hpu", {"MASTER_PORT": str(port), **extras}),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr[-5000:]
    assert sorted(path.name for path in Path().glob("rank-*")) == [
        f"rank-{n}-{device}" for n in (0, 1)
    ]


def test_a_dying_rank_ends_the_job_with_its_error_and_leaves_no_process():
    code = """
        import os, time, torch
        from optimum_gaudi_ext import GaudiTrainingArguments
        args = GaudiTrainingArguments("out")
        open(f"pid-{os.getpid()}", "w").close()
        torch.distributed.barrier()
        if args.process_index == 1:
            raise KeyError("only on rank one")
        time.sleep(3600)
    """
    error = gaudi_ext(
        "run", "--cards", "2", script(code), env=NO_EXTRAS, simulated=True, status=1
    ).stderr
    assert "KeyError: 'only on rank one'" in error
    assert "rank 1 failed first" in error
    assert [psutil.pid_exists(int(path.name[4:])) for path in Path().glob("pid-*")] == [False] * 2


@pytest.mark.parametrize(
    "signalled", ["os.getppid()", pytest.param("os.getpid()", marks=THREE_IMPORTS)]
)
def test_sigterm_ends_the_launcher_with_143_after_a_save(signalled):
    code = f"""
        import os, signal
        from optimum_gaudi_ext import GaudiTrainer
        from tests.support import runs, tiny
        stop = runs.At(2, lambda **_: os.kill({signalled}, signal.SIGTERM))
        options = {{"callbacks": [stop] * int(os.environ["RANK"])}}
        flags = {{"dataloader_num_workers": 1, "dataloader_persistent_workers": True}}
        tiny.trainer(options=options, use_cpu=True, max_steps=10**6, **flags).train()
    """
    error = gaudi_ext("run", "--cards", "2", script(code), env=NO_EXTRAS, status=143).stderr
    (checkpoint,) = Path("out").iterdir()
    assert f"Stopped by SIGTERM. Saved {checkpoint}." in error
    assert "Traceback" not in error


def test_more_ranks_than_cards_is_one_error():
    code = "import optimum_gaudi_ext as g; g.GaudiTrainingArguments('out')"
    options = {"simulated": True, "env": {"GAUDI_SIMULATOR_CARDS": "1", **NO_EXTRAS}, "status": 2}
    assert "this machine has 1" in gaudi_ext("run", "--cards=2", script(code), **options).stderr


@pytest.mark.long(reason="four new interpreters start, and two import torch")
def test_multi_node_options_reach_torchrun():
    code = """
        import os, sys
        open("{RANK}-of-{WORLD_SIZE}".format(**os.environ) + sys.argv[1], "w").close()
    """
    shared = f"run --cards 1 --nnodes 2 --master-addr 127.0.0.1 --master_port {free_port()}".split()
    nodes = [
        subprocess.Popen(
            [BIN / "gaudi-ext", *shared, "--node_rank", str(rank), script(code), "--r"],
            env=environment(False),
        )
        for rank in range(2)
    ]
    assert [node.wait(timeout=300) for node in nodes] == [0, 0]
    assert sorted(path.name for path in Path().glob("*-of-*")) == ["0-of-2--r", "1-of-2--r"]


def test_torchruns_options_need_cards(capsys):
    assert main(["run", "--nnodes", "2", script("")]) == 2
    assert "needs --cards" in capsys.readouterr().err
