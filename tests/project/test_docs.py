import re
import runpy
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

import optimum_gaudi_ext
from optimum_gaudi_ext import simulator, trl, utils
from optimum_gaudi_ext.planning.speed import FUSED_ATTENTION
from scripts import flag_reference
from tests.support.cases import config_file
from tests.support.processes import ROOT, gaudi_ext, python, script
from tests.training.test_removed_flags import OPTIMUM_HABANA_FIELDS

MANUAL = "\n".join(page.read_text() for page in sorted((ROOT / "docs").glob("*.md")))


def test_every_public_name_is_in_the_manual():
    names = [*optimum_gaudi_ext.__all__, *simulator.__all__, *trl.__all__, *utils.__all__]
    names += ["SentenceTransformerGaudiTrainer", "SentenceTransformerGaudiTrainingArguments"]
    assert [name for name in names if not re.search(rf"\b{name}\b", MANUAL)] == []


@pytest.mark.parametrize("page", flag_reference.TABLES)
def test_the_flag_reference_is_current(page):
    expected = f"<!-- flags -->\n{flag_reference.TABLES[page]()}\n<!-- /flags -->"
    assert expected in (ROOT / "docs" / page).read_text(), "run `make docs`"


def test_the_migration_page_has_every_flag_of_optimum_habana():
    page = (ROOT / "docs/migrating.md").read_text()
    assert [name for name in OPTIMUM_HABANA_FIELDS.split() if f"`--{name}`" not in page] == []


OLD_SCRIPT = """
    import torch
    from transformers import HfArgumentParser

    from optimum.habana import GaudiConfig, GaudiTrainer, GaudiTrainingArguments
    from optimum.habana.transformers.modeling_utils import adapt_transformers_to_gaudi
    from optimum.habana.utils import check_optimum_habana_min_version, set_seed
    from tests.support import tiny

    check_optimum_habana_min_version("1.21.0.dev0")
    adapt_transformers_to_gaudi()
    set_seed(1)
    (args,) = HfArgumentParser(GaudiTrainingArguments).parse_args_into_dataclasses()
    config = GaudiConfig.from_pretrained(args.gaudi_config_name, token=None)
    trainer = GaudiTrainer(tiny.model(), config, args, train_dataset=tiny.records())
    trainer.train()
    print(trainer.model.device, args.gaudi_plan.mode, args.overwrite_output_dir)
"""


@pytest.mark.compat
def test_an_old_script_runs_after_the_migration_pages_command():
    name, page = script(OLD_SCRIPT), (ROOT / "docs/migrating.md").read_text()
    subprocess.run(re.findall(r"```bash\n(.*?)```", page, re.DOTALL)[0], shell=True, check=True)
    config = config_file(use_torch_autocast=True, autocast_fp32_ops=["mul"])
    flags = "--use_habana --use_lazy_mode --overwrite_output_dir --warmup_ratio 0.1 --gaudi_strict"
    result = gaudi_ext("run", name, *flags.split(), "--gaudi_config_name", config, simulated=True)
    assert result.stdout.endswith("hpu:0 lazy True\n")


def test_every_link_between_pages_leads_to_a_page_and_a_heading():
    broken = []
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.mark.long(reason="it downloads a real model, and rehearses it twice")
def test_the_porting_guide_finds_the_new_graphs_and_its_fix_works():
    script(blocks("porting.md", "python")[0], "finetune.py")
    _, *command = shlex.split(blocks("porting.md", "bash")[1].replace("\\\n", ""))
    assert re.search(": recompilation: .*: new_graphs: ", gaudi_ext(*command).stderr, re.DOTALL)
    assert "No findings." in gaudi_ext(command[0], "--shape_buckets=4", *command[1:]).stderr


@pytest.mark.long(reason="it downloads a real model, and trains it until it answers")
def test_the_tutorial_ends_with_a_merged_model_that_answers_and_stops():
    make_data, use_model = blocks("tutorial.md", "python")
    python(script(make_data))
    Path("job.yaml").write_text(blocks("tutorial.md", "yaml")[0])
    commands = [shlex.split(block)[1:] for block in blocks("tutorial.md", "bash")[1:]]
    estimate, preview, rehearsal, training = (gaudi_ext(*command) for command in commands)
    assert "It fits." in estimate.stdout
    assert 'LEARNT   "100 means Continue.<|endoftext|>"' in preview.stdout
    assert re.search(r"stopped after 10 optimizer steps.*No findings", rehearsal.stderr, re.DOTALL)
    assert re.search(r'After: "\d+ means [^"]+<\|endoftext\|>"\n', training.stdout)
    alone = "import sys; sys.modules['peft'] = sys.modules['optimum_gaudi_ext'] = None\n"
    assert python(script(alone + use_model)).stdout == blocks("tutorial.md", "text")[-1]


@pytest.mark.simulated
def test_the_trainer_of_the_contributors_page_trains_with_a_prepared_teacher():
    names = runpy.run_path(script(blocks("extending.md", "python")[0]))
    assert names["trainer"].state.global_step == 4
    assert names["teacher"].config._attn_implementation == FUSED_ATTENTION


@pytest.mark.long(reason="it copies the project and starts pytest there")
def test_the_fused_layer_of_the_contributors_page_passes_its_test():
    _, layer, test, *_ = blocks("extending.md", "python")
    line = blocks("extending.md", "diff")[0].removeprefix("+")
    for folder in ("optimum_gaudi_ext", "tests"):
        shutil.copytree(ROOT / folder, folder)
    shutil.copy(ROOT / "pyproject.toml", ".")
    Path("optimum_gaudi_ext/modeling/offset_rms_norm.py").write_text(layer)
    Path("tests/training/test_offset_rms_norm.py").write_text(test)
    registry = Path("optimum_gaudi_ext/modeling/registry.py")
    head, tail = registry.read_text().rsplit(")", 1)
    registry.write_text(
        head.replace(" import (", " import (offset_rms_norm,", 1) + line + ")" + tail
    )
    result = python("-m", "pytest", "tests/training/test_offset_rms_norm.py")
    assert "1 passed" in result.stdout


@pytest.mark.long(reason="a new interpreter trains the benchmark's model")
@pytest.mark.parametrize("system", ["stock", "ours"])
def test_the_benchmarks_path_for_a_card_runs(system):
    env = {"PT_HPU_LAZY_MODE": "1", "PT_HPU_AUTOLOAD": "1"}
    flags = ["tokens", "--system", system, "--steps", "2"]
    result = python(Path(ROOT, "benchmarks/workload.py"), *flags, simulated=True, env=env)
    assert '"warm": ' in result.stdout
