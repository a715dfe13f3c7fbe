"""What a run writes to `output_dir`, and whether a command starts it, resumes it or finds it finished."""

import json
import logging
import math
import shutil
import uuid
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError
from . import files, identity
from .checkpoints import Checkpoint, Checkpoints
from .lock import locked
from .logs import StepLog
from .settings import CheckpointSettings

logger = logging.getLogger(__name__)

FINAL_MARK = "deepspeed_rl.json"
ELSEWHERE = "Choose another folder with --set rl.output_dir=..."


class Found(NamedTuple):
    """What was in the folder."""

    history: list[dict[str, float]]
    checkpoint: Checkpoint | None = None
    start_weights: str | None = None
    is_finished: bool = False


class RunFolder:
    def __init__(self, path: str, settings: CheckpointSettings, usual_metric: str) -> None:
        self.path = Path(path).expanduser()
        self.final, self._run = self.path / "final", self.path / "run.json"
        self.metrics, self.samples = StepLog(self.path / "metrics.jsonl"), StepLog(self.path / "samples.jsonl")
        self.checkpoints = Checkpoints(self.path / "checkpoints", settings.keep, settings.best or usual_metric)
        self.run_id = uuid.uuid4().hex[:12]

    def open(self, settings: Mapping[str, Any], steps: int, stack: ExitStack) -> Found:
        """Takes the folder until `stack` closes. It refuses another run's, and changes nothing."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(self.path))
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}. {ELSEWHERE}") from None
        history, saved = self.history(), self.checkpoints.steps()
        self.samples.scan()
        if not (saved or self.final.exists() or any(self.metrics.steps)):  # a run that trained nothing is replaced
            if (self.path / "config.json").exists() and not self.metrics.path.exists():
                raise InputError(f"{self.path} has a config.json that is not a run's. {ELSEWHERE}")
            return Found([])
        if (record := self.record()) is None:
            raise InputError(f"{self.path} already holds a run, and cannot resume it without run.json. {ELSEWHERE}")
        self.run_id, changes = record["id"], identity.changes(record["settings"], settings)
        if fixed := [text for key, text in changes.items() if identity.FIXED.fullmatch(key)]:
            raise InputError(f"{self.path} already holds a run, and not this one: {'; '.join(fixed)}. {ELSEWHERE}")
        mark = files.read_record(self.final / FINAL_MARK) if (self.final / FINAL_MARK).exists() else {}
        is_finished = bool(mark) and steps <= mark["steps"] and mark["step"] >= max(saved, default=0)
        if is_finished and changes:
            raise InputError(
                f"{self.path} already holds a run that has finished, and {'; '.join(changes.values())}. "
                f"Raise rl.steps to continue it so, or use --export or --eval-only. Or: {ELSEWHERE}"
            )
        if self.final.exists() and not is_finished and max(saved, default=0) < mark.get("step", 1):
            raise InputError(
                f"{self.path} already holds a run, whose last checkpoint is gone. To go on after step "
                f"{max(saved, default=0)} and replace the later ones, move {self.final} away. Or: {ELSEWHERE}"
            )
        for text in changes.values():
            logger.warning("Changed since the run began: %s.", text)
        if saved and any(map(identity.SHAPE_SCORES.fullmatch, changes)):
            logger.warning("The best checkpoint is still chosen among all scores, those from before this change too.")
        checkpoint = self.checkpoints.open(saved[-1]) if saved else None
        if is_finished and checkpoint and checkpoint.step < mark["step"]:
            checkpoint = None
        return Found(history, checkpoint, record["start_weights"], is_finished)

    def record(self) -> dict[str, Any] | None:
        return files.read_record(self._run) if self._run.exists() else None

    def history(self) -> list[dict[str, float]]:
        self.metrics.scan()
        rows = self.metrics.read(self.metrics.steps)
        return [
            {
                key: math.nan if value is None else value
                for key, value in row.items()
                if isinstance(value, int | float | None)
            }
            for row in rows
        ]

    def begin(self, step: int, config: Mapping[str, Any], settings: Mapping[str, Any], start_weights: str) -> None:
        """Forgets what came after the checkpoint of `step`. That step's metrics are logged again."""
        self.checkpoints.discard_unfinished()
        self.metrics.rewind(step)
        self.samples.rewind(step + 1)
        with files.writing(self._run):
            files.write_text(self.path / "config.json", json.dumps(config, indent=2) + "\n")
            files.write_record(self._run, {"id": self.run_id, "start_weights": start_weights, "settings": settings})

    def log(self, metrics: Mapping[str, float]) -> None:
        row = {key: value if math.isfinite(value) else None for key, value in metrics.items()}
        self.metrics.append(int(metrics["step"]), [row])

    def sync(self) -> None:
        """Before a checkpoint, which must not outlast the rows that lead up to it."""
        for log in self.metrics, self.samples:
            files.sync(log.path)

    def mark_final(self, step: int, steps: int) -> None:
        """Only a final/ with this mark makes the run finished."""
        with files.writing(self.final / FINAL_MARK):
            files.sync(self.metrics.path)
            files.write_record(self.final / FINAL_MARK, {"step": step, "steps": steps})

    def log_evaluation(self, result: Mapping[str, Any], samples: Iterable[Mapping[str, Any]]) -> Path:
        """In a folder of its own, so it needs no lock and replaces nothing."""
        taken = [int(path.name) for path in self.path.glob("evaluations/*") if path.name.isdecimal()]
        folder = self.path / "evaluations" / str(max(taken, default=0) + 1)
        with files.writing(folder):
            shutil.rmtree(files.partial(folder), ignore_errors=True)
            files.partial(folder).mkdir(parents=True)
            (files.partial(folder) / "result.json").write_text(json.dumps(result, indent=2) + "\n")
            StepLog(files.partial(folder) / "samples.jsonl").append(result["step"], samples)
            files.publish(folder)
        return folder
