"""Peak memory of `gaudi-ext train` on 20 MB and 200 MB. Writes a section of docs/data.md."""

import csv
import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from report import publish, table

from optimum_gaudi_ext.finetune.data.reading import python_manual

MEGABYTES = (20, 200)
FORMATS = {"txt": "text", "jsonl": "json", "json": "json", "csv": "csv", "parquet": "parquet"}
TRAIN = [sys.executable, "-m", "optimum_gaudi_ext", "train"]
BRIEFLY = "--max_steps 2 --max_length 128 --use_cpu"
BRIEFLY += " --per_device_train_batch_size 1 --per_device_eval_batch_size 1"
PEER = "import datasets, sys; datasets.load_dataset(sys.argv[1], data_files=sys.argv[2])"


def prepare(folder, megabytes):
    """In a process of its own: a child's peak counts what its parent held."""
    import pyarrow.json
    import pyarrow.parquet
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.save_pretrained(folder / "model")
    config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=1)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder / "model")

    paragraphs = [part for topic in python_manual() for part in topic.split("\n\n") if part]
    texts, size = [], 0
    for number, paragraph in enumerate(itertools.cycle(paragraphs)):
        texts.append(f"{number}. {paragraph}")
        if (size := size + len(texts[-1])) > megabytes * 10**6:
            break
    records = [json.dumps({"text": text}) for text in texts]
    (folder / "data.txt").write_text("\n".join(texts), encoding="utf-8")
    (folder / "data.jsonl").write_text("\n".join(records))
    (folder / "data.json").write_text(f"[{','.join(records)}]")
    with open(folder / "data.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(texts)])
    whole = pyarrow.json.read_json(folder / "data.jsonl")
    pyarrow.parquet.write_table(whole, folder / "data.parquet", compression="none")


def peak(command, folder):
    variables = {**os.environ, "HF_DATASETS_CACHE": str(folder / "cache"), "HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(command, cwd=folder, env=variables, stdout=subprocess.DEVNULL) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"{command} failed.")
    return f"{usage.ru_maxrss * 1024 / 10**6:.0f} MB"


def measure(megabytes):
    with tempfile.TemporaryDirectory() as name:
        folder, peaks = Path(name), {}
        subprocess.run([sys.executable, __file__, name, str(megabytes)], check=True)
        command = [*TRAIN, "--model", "model", "--data", "data.jsonl", *BRIEFLY.split()]
        peaks["`train`, JSON Lines"] = peak(command, folder), ""
        for suffix, builder in FORMATS.items():
            peaks[f"`--preview`, .{suffix}"] = (
                peak([*TRAIN, "--preview", "--data", f"data.{suffix}"], folder),
                peak([sys.executable, "-c", PEER, builder, f"data.{suffix}"], folder),
            )
    return peaks


if __name__ == "__main__":
    if sys.argv[1:]:
        prepare(Path(sys.argv[1]), int(sys.argv[2]))
    else:
        small, large = map(measure, MEGABYTES)
        rows = [[job, small[job][0], large[job][0], small[job][1], large[job][1]] for job in small]
        header = ["Peak memory", "20 MB of text", "200 MB", "`load_dataset`, 20 MB", "200 MB"]
        print(text := table(header, rows))
        publish("memory", text, "data.md")
