"""The examples' data: a JSON Lines file of yours, or this Python's own docstrings."""

import ast
import sysconfig
from pathlib import Path

from datasets import Dataset

PACKAGES = ("asyncio", "email", "logging", "unittest")


def docstrings():
    """Yields the package, name, first paragraph and remaining text of each documented function."""
    for package in PACKAGES:
        for file in sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py")):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.FunctionDef) and (text := ast.get_docstring(node)):
                    summary, _, rest = text.partition("\n\n")
                    yield package, node.name, " ".join(summary.split()), " ".join(rest.split())


def load(file, default_records):
    """Returns a `train` and a `test` split. A tenth is held out."""
    if file is None:
        data = Dataset.from_list(list(default_records))
    elif Path(file).is_file():
        data = Dataset.from_json(file)
    else:
        raise SystemExit(f"--data: there is no file {file}.")
    return data.train_test_split(test_size=0.1, seed=0)
