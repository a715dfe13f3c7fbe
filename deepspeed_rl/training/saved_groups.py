"""A group that no step has trained on yet, as a checkpoint holds it: in plain values, which outlast classes."""

import pickle
from typing import Any

from ..errors import first_line, warn_once
from ..experience import Experience, ExperienceId
from ..rewards.scorer import Score
from ..workflows.results import Status
from ..workflows.runner import Result


def _with_scores(info: dict[str, Any], kind: Any) -> dict[str, Any]:
    return info | ({"scores": {label: kind(s) for label, s in info["scores"].items()}} if "scores" in info else {})


def encode(result: Result | None, calls: dict[int, Any]) -> bytes:
    """A finished group's result, or an unfinished one's calls to the model."""
    try:
        if result:
            experiences = [vars(e) | {"id": tuple(e.id), "info": _with_scores(e.info, tuple)} for e in result[1]]
            return pickle.dumps({"status": tuple(result[0]), "experiences": experiences})
    except Exception as error:  # a workflow may put anything into `info`
        warn_once(f"A finished group cannot be saved, so a resumed run will play it again: {first_line(error)}")
    return pickle.dumps({"calls": calls})


def decode(data: bytes) -> tuple[Result | None, dict[int, Any]]:
    try:
        saved = pickle.loads(data)
    except (AttributeError, ImportError) as error:
        warn_once(f"A finished group cannot be read, so it is played again: {first_line(error)}")
        return None, {}
    if "calls" in saved:
        return None, saved["calls"]
    experiences = [
        Experience(**e | {"id": ExperienceId(*e["id"]), "info": _with_scores(e["info"], Score._make)})
        for e in saved["experiences"]
    ]
    return (Status(*saved["status"]), experiences), {}
