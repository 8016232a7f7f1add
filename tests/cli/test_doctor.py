"""On a mock host: its own root folder, `hl-smi`, SDK and package metadata."""

import json
import multiprocessing
import os
import shutil
import sys
from pathlib import Path

import pytest

from optimum_gaudi_ext.cli import doctor
from optimum_gaudi_ext.cli.doctor import checks, machine, probe, variables
from optimum_gaudi_ext.cli.doctor.import_check import ImportCheck
from optimum_gaudi_ext.cli.main import main
from optimum_gaudi_ext.planning.inputs import Host, Options
from optimum_gaudi_ext.planning.plan import make_plan, plan_from_data, plan_to_data
from optimum_gaudi_ext.runtime import child
from optimum_gaudi_ext.simulator.build import native_library
from optimum_gaudi_ext.simulator.switch import SDK_FOLDER
from tests.support.cases import config_file
from tests.support.processes import gaudi_ext, python, script

INTELS_TORCH = "2.13.0a0+git009b5f6"
HL_SMI = """#!/bin/sh
if [ "$1" = -Q ]; then
  echo "0, 3, HL-225, 768 MiB"; echo "1, 5, HL-225, 98304 MiB"
else
  echo "| HL-SMI Version:          hl-1.19.0-fw-58.1.1.1 |"
  echo "| Nic Driver Version:             1.18.0-e4fe12d |"
  echo "| Driver Version:                 {driver} |"
fi
"""


def write(name, text=""):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def install(name, version):
    write(f"site/{name}-0.dist-info/METADATA", f"Name: {name}\nVersion: {version}\n")


def hl_smi(source=HL_SMI, driver="1.24.1-3bf9e81"):
    write("bin/hl-smi", source.replace("{driver}", driver))
    Path("bin/hl-smi").chmod(0o755)


def remove(*paths):
    for path in paths:
        shutil.rmtree(path)


@pytest.fixture
def gaudi_host(monkeypatch, tmp_path):
    """A healthy container with two cards."""
    for index in range(2):
        write(f"root/dev/accel/accel{index}")
        write(f"root/sys/bus/pci/devices/0000:0{index}:00.0/vendor", "0x1da3\n")
    write("root/sys/bus/pci/devices/0000:09:00.0/vendor", "0x8086\n")
    write("root/.dockerenv")
    write("site/habana_frameworks/__init__.py")
    write("site/habana_frameworks/torch/__init__.py")
    write("site/habana_frameworks/torch/required_version.txt", "2.13.0\n")
    install("habana_torch_plugin", "1.24.1.482")
    install("torch", INTELS_TORCH)
    hl_smi()
    for name in [*variables.of_interest(), "KUBERNETES_SERVICE_HOST"]:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(machine, "ROOT", tmp_path / "root")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.syspath_prepend(tmp_path / "site")


@pytest.fixture
def examine(gaudi_host, capsys):
    def examine(*flags):
        try:
            status = main(["doctor", "--json", *flags])
        except SystemExit as stop:
            status = stop.code
        report = json.loads(capsys.readouterr().out)
        assert status == bool(report["problems"])
        assert all(problem["message"] and problem["fix"] for problem in report["problems"])
        return report

    return examine


def kinds(report):
    return [problem["kind"] for problem in report["problems"]]


def without_the_child(monkeypatch, **outcome):
    monkeypatch.setattr(doctor, "check_imports", lambda *_: ImportCheck(stage=None, **outcome))


@pytest.fixture(scope="module")
def built_simulator():
    native_library()  # Now, since the mock host has no compiler.


@pytest.mark.usefixtures("built_simulator")
def test_a_healthy_gaudi_host_whose_cards_are_all_taken(examine, monkeypatch):
    def run(command, timeout, env=None):
        outcome = usual(command, timeout, env)
        files = Path(env["TMPDIR"]).rglob("*") if env else ()
        stored.extend(file.read_bytes() for file in files if file.is_file())
        return outcome

    usual, stored = child.run, []
    monkeypatch.setattr(child, "run", run)
    remove("site/habana_frameworks")
    monkeypatch.setattr(sys, "path", [sys.path[0], str(SDK_FOLDER), *sys.path[1:]])
    monkeypatch.setenv("GAUDI_SIMULATOR_CARDS", "2")
    monkeypatch.setenv("HLS_MODULE_ID", "7")  # Whatever takes a card fails: see the next test.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    report = examine("--use_habana", "--use_lazy_mode", "--bf16", "--hub_token", "hunter2")
    assert b"lazy" in b"".join(stored)
    assert b"hunter2" not in b"".join(stored), "a secret is in its temporary folder"
    assert report["problems"] == report["notes"] == []
    host = report["host"]
    assert (host["sdk_version"], host["driver_version"]) == ("1.24.1.482", "1.24.1-3bf9e81")
    assert (host["pci_cards"], host["sdk_cards"], len(host["device_files"])) == (2, 2, 2)
    assert [card["module_id"] for card in host["cards"]] == ["3", "5"]
    assert host["variables"] == {"HLS_MODULE_ID": "7"}
    assert report["plan"]["mode"] == {"value": "lazy", "reason": "--use_lazy_mode"}


@pytest.mark.simulated(env={"GAUDI_SIMULATOR_CARDS": "2", "HLS_MODULE_ID": "7"})
def test_with_those_variables_no_card_can_be_taken():
    import torch

    from habana_frameworks.torch import hpu

    for take in (hpu.get_device_name, hpu.current_device, lambda: torch.ones(1, device="hpu")):
        with pytest.raises(RuntimeError, match="Can't acquire card"):
            take()


@pytest.mark.long(reason="a fresh interpreter imports Transformers")
def test_a_healthy_laptop():
    output = gaudi_ext("doctor").stdout
    assert "not installed" in output
    assert "there is no Gaudi, and Transformers picks this" in output
    assert output.endswith("No problems found.\n")


def probed(flags):
    """In a fork, so that this process can still load the SDK for itself."""
    child = multiprocessing.get_context("fork").Process(target=probe.main, args=(flags, "answer"))
    child.start()
    child.join()
    return ImportCheck(**json.loads(Path("answer").read_text()))


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("flags", "env"),
    [
        ("", {}),
        ("--use_lazy --bf16 --gaudi_config_name gaudi_config.json", {}),
        ("--torch-compile --adafactor --max_grad_norm=0", {}),
        ("--use_lazy_mode False --fp8", {"PT_HPU_LAZY_MODE": "1"}),
        ("--no_cuda", {}),
        ("--no_use_habana", {}),
        ("", {"GAUDI_SIMULATOR_CARDS": "0", "ACCELERATE_MIXED_PRECISION": "no"}),
    ],
)
def test_the_plan_is_that_of_the_arguments(flags, env):
    import warnings

    from transformers import HfArgumentParser

    from optimum_gaudi_ext import GaudiTrainingArguments
    from tests.support import tiny

    os.environ.update(env)
    config_file(use_fused_adam=True, autocast_fp32_ops=["softmax"])
    check = probed(flags.split())
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        parser = HfArgumentParser(GaudiTrainingArguments)
        (arguments,) = parser.parse_args_into_dataclasses(flags.split(), look_for_args_file=False)
    assert str(plan_from_data(check.plan)) == str(arguments.gaudi_plan)
    assert (check.notices, check.failures) == (tiny.our_warnings(heard), {})


@pytest.mark.simulated(env={"PT_HPU_LAZY_MODE": "1"})
def test_flags_that_cannot_work():
    def problems(flags):
        return list(checks._flags(probed(flags.split())))

    (clash,) = problems("--torch_compile")
    assert "PT_HPU_LAZY_MODE=1 is set" in clash.message
    assert clash.fix.startswith("Unset the variable")
    (unused,) = problems("--use_regional_compilation --data x --lora_rank 8")
    assert "needs --torch_compile" in unused.message
    assert [problem.fix for problem in problems("--use_lasy_mode")] == ["Write --use_lazy_mode."]
    assert "nothing.json" in problems("--gaudi_config_name nothing.json")[0].message
    assert "--shape_buckets" in probed(["--shape_buckets", "-1"]).bad_flag
    assert "max_steps" in probed(["--hub_token", "hunter2", "--max_steps", "hunter2"]).bad_flag
    assert "hunter2" not in Path("answer").read_text()
    assert probed(["job.py", "--data", "x", "--bf16"]).other_flags == ["job.py", "--data"]


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("source", "failures"),
    [("raise OSError('no libSynapse.so')", {"sdk": "OSError: no libSynapse.so"}), (None, {})],
)
def test_the_plan_outlives_an_sdk_that_fails(source, failures):
    write("site/habana_frameworks/__init__.py")
    write("site/habana_frameworks/torch.py", source or "import os; os._exit(3)")
    sys.path.insert(0, "site")
    for name in [name for name in sys.modules if name.startswith("habana_frameworks")]:
        del sys.modules[name]
    check = probed(["--use_lazy_mode"])
    assert (check.failures, check.stage) == (failures, None if source else "sdk")
    assert check.plan["mode"] == "lazy"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("raise ImportError('no libmkl.so')", "ImportError: no libmkl.so"),
        ("import os; print('bye'); os.kill(os.getpid(), 9)", "signal 9 (Killed).\nbye"),
        ("raise SystemExit(0)", "ended with status 0"),
    ],
)
def test_a_torch_that_does_not_import(examine, source, message):
    write("site/torch.py", source)
    report = examine("--use_habana")
    assert kinds(report) == ["torch_failed"]
    assert message in report["problems"][0]["message"]
    assert (report["plan"], report["host"]["versions"]["torch"]) == (None, INTELS_TORCH)


def test_what_hangs_is_ended(examine):
    hang = "import os, time; open('{}', 'w').write(str(os.getpid())); time.sleep(9999)"
    write("site/torch.py", hang.format("torch.pid"))
    hl_smi(f"#!{sys.executable}\n{hang.format('hl-smi.pid')}")
    report = examine("--timeout", "3")
    assert kinds(report) == ["hl_smi_failed", "torch_failed"]
    assert "raise --timeout" in report["problems"][1]["fix"]
    for file in ("torch.pid", "hl-smi.pid"):
        assert not Path("/proc", Path(file).read_text()).exists()


def test_a_running_jobs_files_are_left_alone(examine, monkeypatch):
    names = ("HABANA_LOGS", "PT_HPU_METRICS_FILE", "PT_HPU_RECIPE_CACHE_CONFIG")
    for name in names:
        monkeypatch.setenv(name, "/running/job")
    write("site/torch.py", f"import os; raise OSError([os.getenv(name) for name in {names}])")
    assert "/running/job" not in examine()["problems"][0]["message"]


def no_driver():
    remove("bin", "root/dev")


def bare_container():
    no_driver()
    write("root/sys/module/habanalabs/version", "1.24.0-abc\n")


@pytest.mark.parametrize(
    ("damage", "cards", "expected", "words"),
    [
        (lambda: hl_smi(driver="1.24.0-aaa"), 2, [], ""),
        (lambda: install("torch", "2.13.1+hpu_1.24.1-482.gitabf798b"), 2, [], ""),
        (lambda: install("torch", "2.13.0+cpu"), 2, [], "no lazy mode"),
        (lambda: hl_smi(driver="1.22.1-bd87f71"), 2, ["driver_mismatch"], "GAUDI_RELEASE=1.22.1 "),
        (lambda: install("torch", "2.11.0a0+git1"), None, ["torch_mismatch"], "torch 2.13.0"),
        (lambda: install("torch", "2.13.0"), None, ["torch_replaced"], "PyPI"),
        (lambda: install("torch", "2.14.1+cu130"), None, ["torch_replaced", "torch_mismatch"], ""),
        (lambda: hl_smi("#!/bin/sh\necho broken; exit 3"), 2, ["hl_smi_failed"], "broken"),
        (lambda: hl_smi("no program"), 2, ["hl_smi_failed"], ""),
        (no_driver, 0, ["no_driver"], "modprobe"),
        (bare_container, 0, ["no_device"], "--runtime=habana"),
        (bare_container, None, ["no_device"], "--runtime=habana"),
        (lambda: None, 0, ["no_device"], "finds no card"),
        (lambda: Path("root/dev/accel/accel2").symlink_to("gone"), 0, ["no_access"], "accel2"),
        (lambda: remove("site/habana_frameworks"), None, ["no_sdk"], "system-site-packages"),
        # A laptop's NPU has the same device files.
        (lambda: remove("site/habana_frameworks", "bin", "root/sys"), None, [], "no Gaudi here"),
    ],
)
def test_the_hosts_faults(examine, monkeypatch, damage, cards, expected, words):
    without_the_child(monkeypatch, cards=cards)
    damage()
    sys.path_importer_cache.clear()
    report = examine()
    assert kinds(report) == expected
    assert words in json.dumps([report["problems"], report["notes"]])


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        *((f"{name}=1", "Set PT_HPU_LAZY_MODE ") for name in ("PT_HPU_LAZYMODE", "PT_HPU_LAZY")),
        *((f"{name}=1", "Set PT_HPU_LAZY_MODE ") for name in ("pt_hpu_lazy_mode", "HPU_LAZY_MODE")),
        ("HABANA_VISIBLE_DEVICE=all", "Set HABANA_VISIBLE_DEVICES "),
        ("PT_HPU_LAZY_MODE=true", "Set it to 1"),
        ("HABANA_VISIBLE_MODULES=", "List ids"),
        ("HABANA_VISIBLE_MODULES=0,1", "List ids"),
        ("PT_HPU_AUTOCAST_FP32_OPS_LIST=nothing.txt", "Name a file"),
        ("HABANA_VISIBLE_MODULES=5,3", None),
        ("PT_HPU_ENABLE_LAZY_COLLECTIVES=true", None),
        ("PT_HPU_EAGER_PIPELINE_ENABLE=0", None),
        ("CUDA_VISIBLE_DEVICES=0", None),
    ],
)
def test_variables(examine, monkeypatch, setting, expected):
    without_the_child(monkeypatch, cards=2)
    monkeypatch.setenv(*setting.split("="))
    fixes = [problem["fix"][: len(expected or "")] for problem in examine()["problems"]]
    assert fixes == ([expected] if expected else [])


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_no_secret_is_printed(gaudi_host, form):
    env = {
        "HF_TOKEN": "s3cret-in-a-variable",
        "HABANA_API_KEY": "s3c",
        "PT_HPU_STORE": "redis://me:s3cret/@pass@store.invalid/0?access_token=s3cret&db=1",
        "HABANA_NOTE": "hf_s3cretABCDEFGHIJKLMNOP \udcff",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    flags = ["--hub_token", "s3cret-in-a-flag", "--wandb-api-key=s3cret-after-equals"]
    leak = f"{flags} http://:s3cret@a.invalid https:/s3cret@b.invalid me:s3cret@c.invalid"
    write("site/torch.py", f"import os; raise OSError(os.environ['HF_TOKEN'], {leak!r})")
    result = gaudi_ext("doctor", *form, *flags, env=env, status=1)
    assert "s3c" not in result.stdout + result.stderr
    assert "store.invalid/0?access_token=***&db=1" in result.stdout
    assert "OSError" in result.stdout


def test_a_flag_that_cannot_be_read_is_a_mistake(gaudi_host, monkeypatch, capsys):
    without_the_child(monkeypatch, bad_flag="argument --seed: invalid int value: 's3cret-value'")
    assert main(["doctor", "--hub_token", "s3cret-value"]) == 2
    assert main(["doctor", "--timeout", "0"]) == 2
    assert "invalid int value: '***'" in capsys.readouterr().err


def test_it_imports_no_torch_itself():
    code = "import sys, optimum_gaudi_ext.cli.doctor; assert 'torch' not in sys.modules"
    python(script(code))


def test_lazy_mode_on_stock_torch_as_text(gaudi_host, monkeypatch, capsys):
    plan = plan_to_data(make_plan(Options(use_lazy_mode=True), None, Host(sdk_installed=True)))
    without_the_child(monkeypatch, plan=plan, failures={"sdk": "AssertionError: stock torch"})
    install("torch", "2.13.0+cpu")
    with pytest.raises(SystemExit, match="1"):
        main(["doctor"])
    output = " ".join(capsys.readouterr().out.split())
    for words in (
        "SDK 1.24.1.482, built for torch 2.13.0 driver 1.24.1-3bf9e81",
        "card 1 HL-225, module 5, 98304 MiB in use",
        "mode lazy --use_lazy_mode",
        "Problem (torch_replaced): Lazy mode needs Intel's build",
        "Loading the Gaudi SDK failed: AssertionError: stock torch Fix:",
        "2 problems found.",
    ):
        assert words in output
