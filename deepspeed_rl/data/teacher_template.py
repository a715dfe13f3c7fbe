"""Fills in `rl.algorithm.teacher_context`: what a teacher is shown around a sample's prompt."""

import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from deepspeed_rl.data.cells import normalize_structure
from deepspeed_rl.data.columns import ColumnPath
from deepspeed_rl.data.prompt_template import split_template
from deepspeed_rl.errors import InputError
from deepspeed_rl.tokenization.messages import extract_text
from deepspeed_rl.tokenization.special_tokens import BREAK

PROMPT: ColumnPath = ("prompt",)
PARAGRAPH_BREAK = "\n\n"
# This also matches the fields of `str.format`, such as {info[solution]} and {answer:.2f}.
_BRACED_NAME = re.compile(r"\{(\w+)(?:[.\[!:][^{}]*)?\}")


class ContextText(NamedTuple):
    """The texts on either side of the prompt."""

    before: str
    after: str


class TeacherTemplate:
    """One or more paragraphs. A sample's context has those whose fields all have a value.

    Args:
        paragraphs: Their fields are written as in `data.template`.
        prompt_path: The column of prompts, whose name is another way to write {prompt}.

    Attributes:
        fields: All fields but the prompt, in order.
        text_braces: The single braces that are no field, as in \\boxed{x}, each with its name.
    """

    def __init__(self, paragraphs: Sequence[str], prompt_path: ColumnPath | None = None) -> None:
        self._paragraphs = [
            [PROMPT if piece in (("",), prompt_path) else piece for piece in split_template(text)]
            for text in paragraphs
        ]
        pieces = [piece for paragraph in self._paragraphs for piece in paragraph]
        if pieces.count(PROMPT) > 1:
            raise InputError("rl.algorithm.teacher_context has the prompt twice. Remove one.")
        if not any(piece != PROMPT and "".join(piece).strip() for piece in pieces):
            raise InputError(
                "rl.algorithm.teacher_context adds nothing to the prompt. "
                'Name a column or the feedback, as in "A correct solution: {solution}".'
            )
        self.fields = list(dict.fromkeys(_list_fields(pieces)))
        self.has_text_before_prompt = PROMPT in pieces[1:]
        self.text_braces = {
            match[0]: match[1]
            for text in paragraphs
            # Doubled braces are text on purpose.
            for piece in split_template(text.replace("{{", " "))
            if isinstance(piece, str)
            for match in _BRACED_NAME.finditer(piece)
        }

    def fill(self, look_up: Callable[[ColumnPath], object]) -> ContextText | None:
        """Returns None if the template has fields, and no paragraph with one can be filled."""
        values = {path: _to_text(look_up(path)) for path in self.fields}
        kept = [each for each in self._paragraphs if all(map(values.get, _list_fields(each)))]
        if self.fields and not any(map(_list_fields, kept)):
            return None
        if not any(PROMPT in paragraph for paragraph in kept):
            kept.insert(0, [PROMPT])

        sides = [""]
        for index, paragraph in enumerate(kept):
            if index:
                sides[-1] += PARAGRAPH_BREAK
            for piece in paragraph:
                if piece == PROMPT:
                    sides.append("")
                else:
                    sides[-1] += piece if isinstance(piece, str) else values[piece]
        return ContextText(*map(_make_encodable, sides))


def _list_fields(pieces: Sequence[str | ColumnPath]) -> list[ColumnPath]:
    return [piece for piece in pieces if not isinstance(piece, str) and piece != PROMPT]


def _to_text(value: object) -> str:
    """Returns "" for an empty cell. A list of messages or of texts gives a line for each."""
    value = normalize_structure(value)
    if value is None or value == [] or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list) and all(isinstance(item, dict) and "role" in item for item in value):
        value = [extract_text(message.get("content")) for message in value]
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        # A list's own text would double the backslashes of LaTeX, and escape a program's lines.
        value = "\n".join(value)
    text = str(value)
    return text if text.strip() else ""


def _make_encodable(text: str) -> str:
    """A reply or a program's error may hold any character, and must not stop the run."""
    return text.replace(BREAK, "").encode(errors="replace").decode()


def has_value(value: object) -> bool:
    return bool(_to_text(value))
