"""Lets a program watch a run, add metrics and stop it."""

from collections.abc import Mapping
from pathlib import Path

from ..experience import Experience


class RunState:
    """What a callback sees. `metrics` is the step's row of metrics.jsonl, so far."""

    def __init__(self, rank: int) -> None:
        self.step, self.rank, self.should_stop = 0, rank, False
        self.metrics: dict[str, float] = {}

    def log(self, metrics: Mapping[str, float]) -> None:
        self.metrics |= {key: float(value) for key, value in metrics.items()}

    def stop(self) -> None:
        """From any rank. The step is finished, evaluated and saved as the last."""
        self.should_stop = True


class Callback:
    """Define the methods that you need. They run on every rank."""

    def on_rollout(self, state: RunState, experiences: list[Experience]) -> None:
        """With all ranks' experiences, before the update."""

    def on_step(self, state: RunState) -> None: ...

    def on_evaluation(self, state: RunState) -> None: ...

    def on_save(self, state: RunState, folder: Path) -> None: ...
