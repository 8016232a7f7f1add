"""The value in one cell of a record, as text or as a list."""

import json
import math
import re
from typing import Any

from optimum_gaudi_ext.finetune.data.files.bounds import out_of_memory
from optimum_gaudi_ext.finetune.data.files.decoding import MAX_RECORD, too_large
from optimum_gaudi_ext.planning.messages import GaudiError

# With these out of the way, a string ends at its next quote.
_ESCAPES = {"\\\\": r"\x5c", "\\'": r"\x27", '\\"': r"\x22"}
_PYTHON = re.compile(r"""'[^']*'|"[^"]*"|True|False|None|nan|[()]|,(?=\s*[\]})])""")
_IN_JSON = {
    "True": "true",
    "False": "false",
    "None": "null",
    "nan": "null",
    "(": "[",
    ")": "]",
    ",": "",
}


def as_text(where: str, column: str, value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, int | float):
        return json.dumps(value) if isinstance(value, bool) else str(value)
    if not isinstance(value, str):
        hint = " From pandas, save with orient='records'." * (
            isinstance(value, dict) and "0" in value
        )
        raise GaudiError(f"{where}: {column!r} must hold text, not {repr(value)[:60]}.{hint}")
    if len(value) > MAX_RECORD:
        raise too_large(where)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise GaudiError(f"{where}: {column!r} holds half of a surrogate pair.") from error
    return value


def parsed(where: str, column: str, value: Any) -> Any:
    """A table's cell holds a list as JSON, or as Python prints it if pandas wrote the file."""
    if not isinstance(value, str):
        return value
    if len(value) > MAX_RECORD:
        raise too_large(where)
    for respelt in (str, _python_as_json):
        try:
            return json.loads(respelt(value)) if value.strip() else None
        except (ValueError, RecursionError):
            continue
        except MemoryError as error:
            raise out_of_memory(where) from error
    raise GaudiError(
        f"{where}: {column!r} must hold a list, or one written as JSON, not {value[:60]!r}."
    )


def _python_as_json(cell: str) -> str:
    """`ast.literal_eval` would need over a hundred times the cell's size."""

    def in_json(found: re.Match[str]) -> str:
        if found[0] in _IN_JSON:
            return _IN_JSON[found[0]]
        if (text := found[0][1:-1]).isalnum() or not text:  # Most are keys and roles.
            return f'"{text}"'
        escaped = text.encode("latin-1", "backslashreplace")
        return json.dumps(escaped.decode("unicode_escape"), ensure_ascii=False)

    for escape, by_number in _ESCAPES.items():
        cell = cell.replace(escape, by_number)
    return _PYTHON.sub(in_json, cell)
