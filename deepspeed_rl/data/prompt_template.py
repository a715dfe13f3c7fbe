"""Fills in `data.template`, in which {} is the prompt and {name} is another column."""

import math
import re
from collections.abc import Callable

from deepspeed_rl.data.cells import normalize_structure
from deepspeed_rl.data.columns import (
    ColumnPath,
    Row,
    format_path,
    get_column,
    list_columns,
    normalize_name,
)
from deepspeed_rl.errors import InputError, suggest, warn_once

# Only the last alternative is a field. The others keep the braces of a LaTeX command, and
# doubled braces, from being read as one.
_BRACES = re.compile(r"\\[A-Za-z]+(?:\{[^{}]*\})+|\{\{|\}\}|\{(?P<name>[\w. -]*)\}")

# These braces are text unless a column has their name: x^{ab}, a_{ij}, log_{2}, and {...}.
_TEXT_BRACES = re.compile(r"(?<=\^)\{|(?<=\b[^\W_]_)\{|(?<=_)\{-?(\w|[\d.]+)\}|\{\W+\}")


def list_field_paths(template: str) -> list[ColumnPath]:
    """Returns the columns that a template's fields name."""
    names = [match["name"] for match in _BRACES.finditer(template) if match["name"]]
    return [tuple(name.split(".")) for name in names]


def split_template(template: str) -> list[str | ColumnPath]:
    """Returns a template's texts and fields in order. The field {} has an empty name."""
    pieces: list[str | ColumnPath] = []
    position = 0
    for match in _BRACES.finditer(template):
        pieces.append(template[position : match.start()])
        position = match.end()
        if match["name"] is None or _TEXT_BRACES.match(template, match.start()):
            pieces.append(_undouble_braces(match[0], template))
        else:
            pieces.append(tuple(match["name"].split(".")))
    return [piece for piece in (*pieces, template[position:]) if piece]


def _undouble_braces(text: str, template: str) -> str:
    """A template that doubles an opening brace was written for `str.format`."""
    return text.replace("{{", "{").replace("}}", "}") if "{{" in template else text


class PromptTemplate:
    """Unlike `str.format`, it keeps the braces of LaTeX, which prompts often hold.

    Attributes:
        text: The template.
        column_paths: The columns that its fields name.
    """

    def __init__(self, text: str, prompt_path: ColumnPath, answer_path: ColumnPath | None) -> None:
        self.text = text
        self._prompt_path = prompt_path
        self._answer_path = answer_path
        self.column_paths = list_field_paths(text)
        self._known_columns: set[str] = set()
        # These are the fields for which no row has had a value yet.
        self._unfilled_paths = [
            tuple(match["name"].split("."))
            for match in _BRACES.finditer(text)
            if match["name"] not in (None, "", "prompt")
            and not _TEXT_BRACES.match(text, match.start())
        ]

    def register_column(self, name: str) -> None:
        """Notes that the data has this column, even if some rows lack it."""
        self._known_columns.add(normalize_name(name))

    def register_row(self, row: Row) -> int:
        """Notes which fields the row fills. Returns about how many characters they add."""
        count = 0
        for path in self.column_paths:
            value = get_column(row, path)
            count += len(str(value))
            if value is not None and path in self._unfilled_paths:
                self._unfilled_paths.remove(path)
        return count

    def validate_fields(self, first_row: Row, data_name: str) -> None:
        """Refuses a field that names no column of the rows that have been registered."""
        for path in self._unfilled_paths:
            name = format_path(path)
            if len(path) > 1 or normalize_name(name) not in self._known_columns:
                known = sorted({*list_columns(first_row), *self._known_columns} - {name})
                raise InputError(
                    f"No row of {data_name} has anything for {{{name}}} in data.template. "
                    f"{suggest(name, known)} To keep the braces as text, write {{{{{name}}}}}."
                )

    def fill(self, row: Row, prompt: str, escape: Callable[[str], str] = str) -> str:
        """Replaces each field. Braces in a value are only text.

        A column's value goes through `escape`, and `prompt` does not.
        """

        def replace(match: re.Match[str]) -> str:
            name = match["name"]
            if name is None:
                return _undouble_braces(match[0], self.text)

            path = tuple(name.split("."))
            if name in ("", "prompt") or path == self._prompt_path:
                return prompt
            if path == self._answer_path:
                warn_once("data.template puts the answer into the prompt.")
            value = get_column(row, path)
            if value is not None and not (isinstance(value, float) and math.isnan(value)):
                return escape(str(normalize_structure(value)))
            if normalize_name(path[0]) in self._known_columns:
                # A null and an absent key are what an empty cell is in a table.
                warn_once(
                    f"Some rows have nothing for {match[0]} in data.template, so it is empty."
                )
                return ""
            return match[0]

        return _BRACES.sub(replace, self.text)
