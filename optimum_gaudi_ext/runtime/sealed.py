"""Small JSON files that carry their own checksum, so that a changed digit is never believed."""

import json
from typing import Any

import xxhash

_KEY = "xxh3_128"


def dumps(content: dict[str, Any]) -> bytes:
    return json.dumps({**content, _KEY: _checksum(content)}, indent=2).encode()


def loads(stored: bytes, may_be_plain: bool = False) -> dict[str, Any]:
    """Raises `ValueError` for any damage."""
    if not isinstance(content := json.loads(stored), dict):
        raise ValueError("it holds no object")
    if (_KEY in content or not may_be_plain) and content.pop(_KEY, None) != _checksum(content):
        raise ValueError("its checksum differs")
    return content


def _checksum(content: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())
