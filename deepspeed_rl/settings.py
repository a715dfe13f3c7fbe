"""The "rl" block. Each section's type lives beside the code that it sets."""

from dataclasses import dataclass, field, fields
from typing import Any

from .algorithms.settings import AlgorithmSettings
from .data import DataSettings
from .errors import InputError
from .model.lora import LoraSettings
from .rollout import RolloutConfig, SamplingConfig
from .workflows.clients import AuxiliarySettings
from .workflows.environment import EnvSettings
from .workflows.ray_runners import RaySettings
from .workflows.runner import TIMEOUT_SECONDS


@dataclass
class EvalSettings:
    every: int = 50


@dataclass
class CheckpointSettings:
    every: int | None = None


@dataclass(kw_only=True)
class TaskSettings:
    data: DataSettings = field(default_factory=DataSettings)
    env: EnvSettings | None = None
    reward: str | None = None  # None: last_number, unless a workflow or an environment gives the rewards
    workflow: str | None = None
    workflow_args: dict[str, Any] = field(default_factory=dict)
    tools: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class SourceSettings(TaskSettings):
    name: str = ""
    weight: float = 1.0


@dataclass(kw_only=True)
class Settings(TaskSettings):
    sampling: SamplingConfig
    rollout: RolloutConfig
    model: str | None = None
    output_dir: str = "runs/default"
    steps: int = 100
    seed: int = 0
    prompts_per_step: int = 8
    sources: list[SourceSettings] = field(default_factory=list)
    timeout: float | None = TIMEOUT_SECONDS
    auxiliary_models: dict[str, AuxiliarySettings] = field(default_factory=dict)
    algorithm: AlgorithmSettings = field(default_factory=AlgorithmSettings)
    micro_batch_tokens: int | None = None
    compile: bool | None = None
    activation_checkpointing: bool | None = None  # None: if DeepSpeed's block of that name is there
    fp32_head: bool = False
    lora: LoraSettings | None = None
    logged_groups: int = 2
    eval: EvalSettings = field(default_factory=EvalSettings)
    max_staleness: int = 0
    max_concurrent_rollouts: int | None = None
    ray: RaySettings | None = None
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)

    def __post_init__(self) -> None:
        self.fp32_head = self.rollout.fp32_head = self.fp32_head or self.rollout.fp32_head

    def check(self) -> None:
        for key, value, least in (
            ("steps", self.steps, 1),
            ("prompts_per_step", self.prompts_per_step, 1),
            ("micro_batch_tokens", self.micro_batch_tokens, 1),
            ("logged_groups", self.logged_groups, 0),
            ("eval.every", self.eval.every, 1),
            ("max_staleness", self.max_staleness, 0),
            ("max_concurrent_rollouts", self.max_concurrent_rollouts, 1),
            ("timeout", self.timeout, 0.001),
        ):
            if value is not None and not value >= least:
                raise InputError(f"rl.{key} must be at least {least}; got {value}.")
        try:
            self.sampling.check()
        except ValueError as error:
            raise InputError(f"rl.sampling.{error}.") from None
        if self.sampling.seed is not None:
            raise InputError("rl.sampling.seed would give every sample the same random numbers. Set rl.seed instead.")
        is_greedy = self.sampling.temperature <= 0 or self.sampling.top_k == 1
        self.algorithm.check(self.sampling.n_samples_per_prompt, is_greedy, self.sampling.max_new_tokens)
        self._check_sources()

    def _check_sources(self) -> None:
        for key in (f.name for f in fields(TaskSettings) if self.sources):
            if getattr(self, key) != getattr(TaskSettings(), key):
                raise InputError(f"With rl.sources, rl.{key} has no effect. Move it into a source.")
        names = [source.name for source in self.sources]
        for i, source in enumerate(self.sources):
            if not source.name or names.count(source.name) > 1:
                raise InputError(f"rl.sources.{i} needs a name of its own, for its metrics.")
            if not 0 < source.weight < float("inf"):
                raise InputError(f"rl.sources.{i}.weight must be above 0; got {source.weight}.")
