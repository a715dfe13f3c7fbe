"""Experiences whose lists are arrays. Every rank gets all ranks' tokens, and must not make an object of each."""

import struct
from array import array
from dataclasses import replace
from typing import Any

from ..experience import Experience

_TYPE_CODES = {"tokens": "i", "action_mask": "B", "logprobs": "d", "versions": "i"}


def compacted(experience: Experience) -> Experience:
    arrays: dict[str, Any] = {}
    for name, code in _TYPE_CODES.items():
        values = getattr(experience, name)
        arrays[name] = array(code, struct.pack(f"{len(values)}{code}", *values))  # thrice as fast as from the list
    return replace(experience, **arrays)


def expand(experience: Experience) -> Experience:
    """In place, before users' code or a log sees it."""
    for name in _TYPE_CODES:
        if isinstance(values := getattr(experience, name), array):
            setattr(experience, name, list(map(bool, values)) if name == "action_mask" else values.tolist())
    return experience
