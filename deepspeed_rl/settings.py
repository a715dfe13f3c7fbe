"""The "rl" block. Each section's type lives beside the code that it sets."""

from dataclasses import dataclass, field, fields, replace
from typing import Any

from .algorithms.settings import AlgorithmSettings
from .data.settings import DataSettings
from .errors import InputError
from .model.lora import LoraSettings
from .output.settings import CheckpointSettings, ReportSettings
from .rewards.reward import RewardSettings
from .rollout import RolloutConfig, SamplingConfig
from .workflows.clients import AuxiliarySettings
from .workflows.environment import EnvSettings
from .workflows.ray_runners import RaySettings
from .workflows.runner import TIMEOUT_SECONDS


@dataclass
class EvalSamplingSettings:
    n_samples_per_prompt: int = 1  # more give pass@k
    max_new_tokens: int | None = None  # None, here and below: as in rl.sampling
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_new_tokens: int | None = None
    stop: list[str] | None = None


@dataclass
class EvalSettings:
    every: int = 50  # steps; step 0 and the last are always evaluated
    sampling: EvalSamplingSettings = field(default_factory=EvalSamplingSettings)
    pass_reward: float = 1.0  # the least with which a sample passes
    pass_on: str | None = None  # the reward that decides that, and marks the best checkpoint. None: the weighted sum


@dataclass(kw_only=True)
class TaskSettings:
    data: DataSettings = field(default_factory=DataSettings)
    env: EnvSettings | None = None  # an environment, in place of data and reward
    reward: str | list[str | RewardSettings] | None = None  # None: last_number; for LaTeX, math or else boxed
    workflow: str | None = None  # "file.py:name" of a class or a function
    workflow_args: dict[str, Any] = field(default_factory=dict)  # its keywords, or the limits of a run with tools
    tools: list[str] = field(default_factory=list)  # "file.py:function" of each


@dataclass(kw_only=True)
class SourceSettings(TaskSettings):
    name: str = ""  # for its metrics
    weight: float = 1.0  # its share of the groups


@dataclass(kw_only=True)
class Settings(TaskSettings):
    model: str | None = None  # a folder, or a name on the Hugging Face Hub
    strict_load: bool = True  # refuses a model whose files lack weights or have others
    output_dir: str = "runs/default"  # the run's folder
    steps: int = 100  # rollouts, each followed by its update
    seed: int = 0  # fixes the order of tasks and every sample, on any number of ranks
    prompts_per_step: int = 8  # groups a step, over all ranks; it need not divide by their number
    sampling: SamplingConfig
    rollout: RolloutConfig
    algorithm: AlgorithmSettings = field(default_factory=AlgorithmSettings)
    lora: LoraSettings | None = None
    sources: list[SourceSettings] = field(default_factory=list)  # each with the six keys from data to tools
    auxiliary_models: dict[str, AuxiliarySettings] = field(default_factory=dict)  # by name, for workflows
    timeout: float | None = TIMEOUT_SECONDS  # seconds of a workflow's own time
    reward_timeout: float | None = 60.0  # seconds for one call of a Python reward
    reward_timeout_score: float | None = None  # what a lost score counts as in training. None: the sample is left out
    reward_workers: int | None = None  # processes for each, on each rank; 0: the main thread. None: 2 to 8
    micro_batch_tokens: int | None = None  # lower it to save memory. None: what fits, up to 10,240 (CPU: 2,048)
    memory_limit_gb: float | None = None  # GiB that a rank plans with, if less than is free
    compile: bool | None = None  # compiles the decoder layers for the update. None: on a GPU
    activation_checkpointing: bool | None = None  # None: if memory needs it, or DeepSpeed's block is there
    fp32_head: bool = False  # keeps the logits in fp32, in sampling and training alike
    logged_groups: int = 2  # groups a step that go to samples.jsonl
    eval: EvalSettings = field(default_factory=EvalSettings)
    max_staleness: int = 0  # how many steps old a trained token may be
    max_concurrent_rollouts: int | None = None  # groups that run at once, over all ranks
    ray: RaySettings | None = None  # runs workflows in Ray actors
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)
    report: ReportSettings = field(default_factory=ReportSettings)
    max_skipped_updates: int = 5  # in a row, for a loss or a gradient that is not finite; then the run stops
    rank_timeout: float = 300.0  # seconds for which a rank may be frozen or out of reach

    def __post_init__(self) -> None:
        self.fp32_head = self.rollout.fp32_head = self.fp32_head or self.rollout.fp32_head

    @property
    def eval_sampling(self) -> SamplingConfig:
        return replace(
            self.sampling, **{key: value for key, value in vars(self.eval.sampling).items() if value is not None}
        )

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
            ("reward_timeout", self.reward_timeout, 0.001),
            ("reward_workers", self.reward_workers, 0),
            ("checkpoint.every", self.checkpoint.every, 0),
            ("checkpoint.keep", self.checkpoint.keep, 0),
            ("max_skipped_updates", self.max_skipped_updates, 1),
            ("rank_timeout", self.rank_timeout, 1),
            ("memory_limit_gb", self.memory_limit_gb, 1e-6),
        ):
            if value is not None and not value >= least:
                raise InputError(f"rl.{key} must be at least {least}; got {value}.")
        for key, sampling in ("sampling", self.sampling), ("eval.sampling", self.eval_sampling):
            try:
                sampling.check()
            except ValueError as error:
                raise InputError(f"rl.{key}.{error}.") from None
        if self.sampling.seed is not None:
            raise InputError("rl.sampling.seed would give every sample the same random numbers. Set rl.seed instead.")
        is_greedy = self.sampling.temperature <= 0 or self.sampling.top_k == 1
        samples, longest = self.sampling.n_samples_per_prompt, self.sampling.max_new_tokens
        self.algorithm.check(samples, is_greedy, longest, self.steps, self.max_staleness > 0)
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
