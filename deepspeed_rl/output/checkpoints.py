"""The checkpoints/ folder: which are whole, and which are kept. training/resume.py fills them."""

import math
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError, suggest, warn_once
from . import files

MANIFEST = "checkpoint.json"

Rows = Sequence[Mapping[str, float]]


class Checkpoint(NamedTuple):
    step: int
    path: Path
    manifest: dict[str, Any]


class Checkpoints:
    """`metric` marks the best."""

    def __init__(self, folder: Path, keep: int, metric: str) -> None:
        self.folder, self._keep, self.metric = folder, keep, metric

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-([1-9]\d*)", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def open(self, step: int) -> Checkpoint:
        path = self.path(step)
        manifest = files.read_record(path / MANIFEST)
        for name, size in manifest["files"].items():
            if not (path / name).is_file() or (path / name).stat().st_size != size:
                raise InputError(
                    f"{path / name} is missing or cut short. Restore it, or remove {path} to go on from the checkpoint "
                    "before it."
                )
        return Checkpoint(step, path, manifest)

    def choose(self, name: str | int, history: Rows) -> Checkpoint:
        """A step, "last" or "best"."""
        steps = self.steps()
        known = {"last": max(steps, default=None), "best": self.best(history, steps)}
        if (step := (known | {str(each): each for each in steps}).get(str(name).removeprefix("step-"))) is None:
            choice = ", ".join(str(key) for key in (*steps, *known) if known.get(str(key), key)) or "nothing yet"
            raise InputError(f"{self.folder} has no checkpoint {name!r}. It has: {choice}.")
        return self.open(step)

    def best(self, history: Rows, steps: Sequence[int]) -> int | None:
        """Of equals, the earliest."""
        scores = {int(row["step"]): row.get(self.metric, math.nan) for row in history if row["step"] in steps}
        return max((step for step in scores if math.isfinite(scores[step])), key=scores.__getitem__, default=None)

    def begin(self, step: int) -> Path:
        """Where the files go until `commit`."""
        self.discard_unfinished()
        files.partial(self.path(step)).mkdir(parents=True)
        return files.partial(self.path(step))

    def commit(self, step: int, manifest: dict[str, Any], history: Rows) -> None:
        """Older ones go only once this one is on the disk."""
        folder = files.partial(self.path(step))
        sizes = {str(path.relative_to(folder)): path.stat().st_size for path in folder.rglob("*") if path.is_file()}
        files.write_record(folder / MANIFEST, {"step": step} | manifest | {"files": sizes})
        files.publish(self.path(step))
        if not any(self.metric in row for row in history):
            warn_once(
                f"rl.checkpoint.best: there is no metric {self.metric!r} yet. {suggest(self.metric, history[-1])}"
            )
        steps = self.steps()
        for old in set(steps[: -self._keep]) - {self.best(history, steps)}:
            files.remove(self.path(old))

    def discard_unfinished(self) -> None:
        for path in self.folder.glob("step-*.partial"):
            shutil.rmtree(path, ignore_errors=True)
