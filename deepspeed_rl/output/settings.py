"""The "checkpoint" and "report" sections."""

from dataclasses import dataclass, field


@dataclass
class CheckpointSettings:
    every: int | None = 50  # steps. 0 or None: only at a best evaluation, at a signal and at the end
    keep: int = 2  # the latest so many, beside the best. 0: no checkpoints at all
    best: str | None = None  # the metric whose highest value marks it. None: the evaluation's, or reward/mean


@dataclass
class ReportSettings:
    steps: list[int] = field(default_factory=list)  # whose groups it shows. Empty: five, from the first to the latest
