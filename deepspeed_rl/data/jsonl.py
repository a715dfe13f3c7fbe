"""Reads JSON Lines."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import InputError


def read_jsonl(path: Path) -> Iterator[tuple[str, Any]]:
    """Each row, after its file and line. Blank lines and byte-order marks are passed over."""
    try:
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.read(4))
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                if line := line.strip().lstrip("\ufeff"):
                    yield f"{path}, line {number}", _parse(line, f"{path}, line {number}")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise InputError(f"{path} is not valid {encoding} text. Save it as UTF-8.") from None


def _parse(line: str, source: str) -> Any:
    try:
        line.encode()
        return json.loads(line)
    except UnicodeEncodeError:
        raise InputError(f"{source} is not UTF-8 text. Save the file as JSON Lines in UTF-8.") from None
    except json.JSONDecodeError as error:
        raise InputError(
            f"{source} is not valid JSON ({error.msg}, column {error.colno}). Write one JSON object on each line."
        ) from None
