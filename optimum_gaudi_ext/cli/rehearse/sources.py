"""What a script's own files tell before it runs."""

import ast
import functools
import re
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

_LOADERS = {"optimum_gaudi_ext", "habana_frameworks"}
_ASKS_FOR_THE_DEVICE = re.compile(rb"\b(hpu|[Aa]ccelerator|(Seq2Seq|[A-Z]{3,4})?Trainer)\b")


@functools.cache
def _installed_folders() -> tuple[Path, ...]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return tuple(Path(folder).resolve() for folder in folders)


def is_installed_file(name: str | Path) -> bool:
    path = Path(name).resolve()
    return any(map(path.is_relative_to, _installed_folders())) or any(
        part in ("site-packages", "dist-packages") for part in path.parts
    )


def counts_on_autoload(script: str, flags: list[str]) -> bool:
    """Whether it names the HPU or a stock trainer, but imports nothing that would load the SDK."""
    folders = [Path(script).resolve().parent, *map(Path, sys.path)]
    folders = [folder for folder in folders if not is_installed_file(folder)]
    asks = bool(_ASKS_FOR_THE_DEVICE.search(" ".join(flags).encode(errors="replace")))
    files = [Path(script).resolve()]
    for file in files:  # It grows as imports are found.
        try:
            source = file.read_bytes()
            imports = list(_imports(ast.parse(source)))
        except (OSError, SyntaxError, ValueError):  # Python will say so, if it gets there.
            continue
        asks = asks or bool(_ASKS_FOR_THE_DEVICE.search(source))
        for level, parts in imports:
            if not level and parts[0] in _LOADERS:
                return False
            roots = file.parents[level - 1 : level] if level else folders
            files += [new for root in roots for new in _files(root, parts) if new not in files]
    return asks


def _imports(tree: ast.AST) -> Iterator[tuple[int, list[str]]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = node.module.split(".") if node.module else []
            yield from ((node.level, [*package, alias.name]) for alias in node.names)


def _files(root: Path, parts: list[str]) -> Iterator[Path]:
    for part in parts:
        yield from filter(Path.is_file, (root / f"{part}.py", root / part / "__init__.py"))
        root = root / part
