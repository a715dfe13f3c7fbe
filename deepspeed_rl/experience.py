"""What goes into a workflow and what comes out."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

Prompt = str | list[dict[str, Any]]


@dataclass(frozen=True)
class Task:
    """One row of data: the prompt as written and as tokens, its answer, and the row's other columns."""

    prompt: Prompt
    prompt_ids: list[int]
    answer: Any = None
    columns: dict[str, Any] = field(default_factory=dict)
    source: str = ""  # file and line, for messages


class ExperienceId(NamedTuple):
    """The training step, the task's place in it, which of the task's samples, and which sequence of that sample."""

    batch: int
    task: int
    run: int
    step: int = 0


@dataclass
class Experience:
    """One token sequence exactly as sampled. `logprobs` and `versions` have one entry for each action."""

    id: ExperienceId
    tokens: list[int]
    action_mask: list[bool]
    logprobs: list[float]
    versions: list[int]
    finish_reason: str
    reward: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)

    @property
    def generated_ids(self) -> list[int]:
        return [token for token, is_action in zip(self.tokens, self.action_mask, strict=True) if is_action]
