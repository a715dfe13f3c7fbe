"""The "rl" block of the config, and its smaller sections."""

import math
from dataclasses import MISSING, dataclass, fields, replace
from typing import Any, Literal

import pydantic

from deepspeed_rl.config.algorithm import AlgorithmSettings
from deepspeed_rl.config.algorithm_checks import check_algorithm
from deepspeed_rl.config.fast_paths import FastPaths
from deepspeed_rl.config.fields import setting
from deepspeed_rl.config.rollout import RolloutConfig, SamplingConfig
from deepspeed_rl.config.tasks import SourceSettings, TaskSettings
from deepspeed_rl.errors import InputError

TIMEOUT_SECONDS = 600.0
# An auxiliary model's reply has at most this many tokens, unless a call asks for fewer.
AUXILIARY_NEW_TOKENS = 1024


@dataclass(frozen=True)
class LoraSettings:
    r: int = setting(16, "The adapter's matrices have this rank.", gt=0)
    alpha: float | None = setting(
        None, "The adapter's output is scaled by `alpha` / `r`. Null means twice `r`.", gt=0
    )
    target_modules: list[str] | str | None = setting(
        "all-linear",
        "These modules get an adapter. They are named as in peft. Null means peft's defaults.",
    )
    adapter: str | None = setting(
        None,
        "Training starts from this trained adapter, with its own config. "
        "The other keys must not contradict that.",
    )
    merge: bool = setting(
        False, "If true, final/ and exports hold the merged model, and not the adapter."
    )
    options: dict[str, Any] = setting(
        dict, "These go to peft's LoraConfig. They may also stand directly in `rl.lora`."
    )


@dataclass(frozen=True)
class AuxiliarySettings:
    model: str = setting(
        MISSING, "The server knows the model by this name. Without a server, this model is loaded."
    )
    base_url: str | None = setting(None, "An OpenAI-compatible server runs the model at this URL.")
    api_key_env: str | None = setting(
        None,
        "This environment variable holds the API key. "
        "The key itself stays out of the config, which is copied to the run's folder.",
    )


@dataclass(frozen=True)
class EvalSamplingSettings:
    n_samples_per_prompt: int = setting(
        1, "Evaluation draws this many samples for each prompt. More than one gives pass@k."
    )
    max_new_tokens: int | None = setting(
        None, "Unless null, this overrides `rl.sampling.max_new_tokens`."
    )
    temperature: float | None = setting(
        None, "Unless null, this overrides `rl.sampling.temperature`."
    )
    top_p: float | None = setting(None, "Unless null, this overrides `rl.sampling.top_p`.")
    top_k: int | None = setting(None, "Unless null, this overrides `rl.sampling.top_k`.")
    min_p: float | None = setting(None, "Unless null, this overrides `rl.sampling.min_p`.")
    min_new_tokens: int | None = setting(
        None, "Unless null, this overrides `rl.sampling.min_new_tokens`."
    )
    stop: list[str] | None = setting(None, "Unless null, this overrides `rl.sampling.stop`.")


@dataclass(frozen=True)
class EvalSettings:
    every: int = setting(
        50, "Evaluation runs at this interval of steps, and always at step 0 and at the end.", ge=1
    )
    sampling: EvalSamplingSettings = setting(
        EvalSamplingSettings, "This block overrides `rl.sampling` during evaluation."
    )
    pass_reward: float = setting(1.0, "A sample passes if its reward is at least this.")
    pass_on: str | list[str] | None = setting(
        None,
        "The reward of this name decides whether a sample passes, and which checkpoint is best. "
        "In a mixture it may be a list, and each source uses the first name that it has. "
        "Otherwise the sum of the rewards decides.",
    )

    @property
    def pass_on_names(self) -> list[str]:
        if isinstance(self.pass_on, str):
            return [self.pass_on] if self.pass_on else []
        return list(self.pass_on or ())


@dataclass(frozen=True)
class CurriculumSettings:
    skip_easy: float = setting(
        0.75,
        "A row whose samples have all passed is skipped with this chance after one group without "
        "signal. After n such groups in a row, the chance is 1 - (1 - this)^n.",
        ge=0,
        le=1,
    )
    skip_hard: float = setting(
        0.5,
        "A row whose samples have not all passed is skipped with this chance after one group "
        "without signal. After n such groups in a row, the chance is 1 - (1 - this)^n.",
        ge=0,
        le=1,
    )
    max_skip: float = setting(
        0.95,
        "No row is skipped with a higher chance than this, so each one comes back. "
        "With 0, the run only writes the pass rates.",
        ge=0,
        le=0.99,
    )


@dataclass(frozen=True)
class RaySettings:
    runners: int = setting(2, "Each rank runs its workflows in this many Ray actors.", ge=1)
    address: str | None = setting(
        None,
        "The ranks join the Ray cluster at this address. "
        "If null, each starts a Ray of its own, on loopback.",
    )
    actor_options: dict[str, Any] = setting(dict, "These go to each actor's `.options(...)`.")


@dataclass(frozen=True)
class SandboxSettings:
    seconds: float = setting(10.0, "A program may run for this many seconds.", gt=0, le=86400)
    memory_mb: int = setting(
        1024, "Each process of a program may have this many MB of address space.", ge=64
    )
    processes: int = setting(16, "A program may have this many processes and threads.", ge=2)
    output_kb: int = setting(4096, "A program may print this many KB.", ge=1)
    scratch_mb: int = setting(64, "A program may write this many MB to /tmp.", ge=1)
    unprotected: bool = setting(
        False, "If true, programs run without bubblewrap, with your network, files and rights."
    )


@dataclass(frozen=True)
class CheckpointSettings:
    every: int | None = setting(
        50,
        "A checkpoint is saved at this interval of steps. "
        "With 0 or null, one is saved only at a best evaluation, at a signal and at the end.",
        ge=0,
    )
    keep: int = setting(
        2,
        "This many of the latest checkpoints are kept, and the best. With 0, none is saved.",
        ge=0,
    )
    best: str | None = setting(
        None,
        "The best checkpoint has the highest value of this metric, or the lowest of a loss. "
        "Null means the evaluation's metric or, without evaluation, reward/mean.",
    )


@dataclass(frozen=True)
class ReportSettings:
    steps: list[int] = setting(
        list,
        "The report shows groups of these steps. "
        "If the list is empty, it shows five steps, from the first to the latest.",
    )


@dataclass(frozen=True)
class OriginSettings:
    config: str | None = setting(
        None, "The secrets that were left out of this copy are read from this file."
    )
    folder: str | None = setting(
        None, "A relative path is looked for in this folder, and not beside this copy."
    )
    passed: list[str] = setting(
        list, "These objects, such as data, were passed to Trainer, and must be passed again."
    )
    implied: dict[str, Any] = setting(
        dict, "TRL's arguments have set these values. Unless edited, they may be without effect."
    )


@pydantic.with_config(pydantic.ConfigDict(extra="forbid"))
@dataclass(frozen=True, kw_only=True)
class Settings(TaskSettings):
    model: str | None = setting(
        None, "The policy starts from this model: a folder, or a name on the Hugging Face Hub."
    )
    strict_load: bool = setting(
        True, "If true, a model with missing or unexpected weights in its files is refused."
    )
    quantization: Literal["nf4"] | None = setting(
        None, "With nf4, the linear layers are loaded in 4 bits. That needs `rl.lora`."
    )
    trust_remote_code: bool = setting(
        False, "If true, the code that comes with `rl.model` may run."
    )
    images: bool | None = setting(
        None,
        "If true, the model can be shown images. Null means true if the data has any, "
        "so set it where only environments or agents show them.",
    )
    train_tower: bool = setting(False, "If true, the vision tower is trained too.")
    output_dir: str = setting("runs/default", "The run writes all its files to this folder.")
    steps: int = setting(
        100, "The run has this many steps. A step is a rollout, followed by its updates.", ge=1
    )
    epochs: float | None = setting(
        None, "The run passes this many times over the rows. Set this or `steps`.", gt=0
    )
    seed: int = setting(
        0, "The seed fixes the order of the tasks and every sample, on any number of ranks."
    )
    prompts_per_step: int = setting(
        8,
        "A step has this many groups over all ranks. The number of ranks need not divide it.",
        ge=1,
    )
    sampling: SamplingConfig = setting(MISSING, "This block says how tokens are sampled.")
    rollout: RolloutConfig = setting(MISSING, "This block sets up the engine that generates.")
    algorithm: AlgorithmSettings = setting(
        AlgorithmSettings, "This block chooses the advantages and the loss."
    )
    lora: LoraSettings | None = setting(
        None, "With this block, a LoRA adapter is trained in place of all weights."
    )
    sources: list[SourceSettings] = setting(
        list,
        "The run mixes these sources of tasks. Each has its own `data`, `env`, `reward`, "
        "`workflow`, `workflow_args` and `tools`.",
    )
    curriculum: CurriculumSettings | None = setting(
        None,
        "With true or this block, rows whose latest groups had no signal are often skipped, "
        "and each row's pass rate goes to pass_rates.jsonl.",
    )
    sampler: str | None = setting(
        None,
        'This class or object, given as "file.py:name", chooses the training rows. '
        "Each row's pass rate goes to pass_rates.jsonl.",
    )
    auxiliary_models: dict[str, AuxiliarySettings] = setting(
        dict, "Workflows can call these models by name. They are not trained."
    )
    tool_parser: str | None = setting(
        None,
        'This function, given as "file.py:function", reads the tool calls in a reply. '
        "If null, they are read in the model's own format.",
    )
    sandbox: SandboxSettings = setting(
        SandboxSettings, "This block limits the programs that the model writes."
    )
    timeout: float | None = setting(
        TIMEOUT_SECONDS,
        "A workflow may take this many seconds, apart from waiting for the model.",
        ge=0.001,
    )
    reward_timeout: float | None = setting(
        60.0, "One call of a Python reward may take this many seconds.", ge=0.001
    )
    reward_timeout_score: float | None = setting(
        None,
        "In training, this replaces a score if the reward times out, loses its worker or gets no "
        "verdict. The sample never gets more than its group's lowest reward, and with null just "
        "that.",
    )
    reward_workers: int | None = setting(
        None,
        "Each Python reward runs in this many processes on each rank, "
        "or with 0 in the main thread. Null means 2 to 8.",
        ge=0,
    )
    micro_batch_tokens: int | None = setting(
        None,
        "A micro-batch has up to this many tokens. "
        "Null means as many as memory holds, up to 10,240 on a GPU and 2,048 on a CPU.",
        ge=1,
    )
    memory_limit_gb: float | None = setting(
        None, "A rank plans with at most this many GiB, even if more is free.", ge=1e-6
    )
    compile: bool | None = setting(
        None, "If true, the decoder layers are compiled for the update. Null means true on a GPU."
    )
    activation_checkpointing: bool | None = setting(
        None,
        "If true, the backward pass computes each layer's activations again. Null means true if "
        "memory needs it, or if the config has DeepSpeed's block of this name.",
    )
    fast_paths: FastPaths = setting(FastPaths, "This block turns single optimizations off.")
    fp32_head: bool = setting(
        False, "If true, the logits are computed in fp32, in sampling and training alike."
    )
    logged_groups: int = setting(2, "This many groups of each step go to samples.jsonl.", ge=0)
    eval: EvalSettings = setting(EvalSettings, "This block says when and how to evaluate.")
    max_staleness: int = setting(
        0, "A token may be trained on this many steps after it was sampled. 0 is on-policy.", ge=0
    )
    max_concurrent_rollouts: int | None = setting(
        None, "At most this many groups are rolled out at once, over all ranks.", ge=1
    )
    ray: RaySettings | None = setting(None, "With this block, workflows run in Ray actors.")
    checkpoint: CheckpointSettings = setting(
        CheckpointSettings, "This block says when checkpoints are saved, and which are kept."
    )
    report: ReportSettings = setting(ReportSettings, "This block says what report.html shows.")
    max_skipped_updates: int = setting(
        5,
        "An update is skipped if its loss or gradient is not finite. "
        "The run stops after this many in a row.",
        ge=1,
    )
    max_failure_rate: float = setting(
        0.2,
        "The run stops once this share of the recent tasks is lost, overall or in one source.",
        gt=0,
        le=1,
    )
    max_logprob_gap: float | None = setting(
        None,
        "The run stops if `logprob_gap` is above this in the first update. "
        "Null means 0.05 in fp32, and 0.5 in 16 bits.",
        gt=0,
    )
    rank_timeout: float = setting(
        300.0, "The run stops if a rank is frozen or out of reach for this many seconds.", ge=1
    )
    origin: OriginSettings | None = setting(
        None, "A run writes this block into its config.json, so that the copy can be run again."
    )

    @property
    def eval_sampling(self) -> SamplingConfig:
        """`sampling`, with the values that `eval.sampling` overrides."""
        values = vars(self.eval.sampling)
        overrides = {key: value for key, value in values.items() if value is not None}
        return replace(self.sampling, **overrides)

    @property
    def restricts_sampling(self) -> bool:
        """True if the loss reads tokens that are drawn from a part of the vocabulary.

        Greedy decoding does not count. Within a set of one token, nothing has a gradient.
        """
        sampling = self.sampling
        is_greedy = sampling.temperature <= 0 or sampling.top_k == 1 or sampling.min_p == 1
        has_filter = sampling.top_k > 0 or sampling.top_p < 1 or sampling.min_p > 0
        has_eos = sampling.eos_token_ids is None or sampling.eos_token_ids
        has_bans = bool(sampling.suppress_tokens or (sampling.min_new_tokens and has_eos))
        algorithm = self.algorithm
        # A divergence alone does not depend on which token was sampled.
        is_only_divergence = algorithm.advantage == "teacher" and algorithm.divergence is not None
        reads_samples = not (algorithm.is_supervised or is_only_divergence)
        return (has_filter or has_bans) and not is_greedy and reads_samples

    @property
    def sampling_mask_width(self) -> int | None:
        """The most ids that one token's sampling mask lists, or None if the run has no masks."""
        if not (self.algorithm.sampling_mask and self.restricts_sampling):
            return None
        if self.rollout.sampling_mask_width:
            return self.rollout.sampling_mask_width
        sampling = self.sampling
        if sampling.top_k > 0:
            # Tokens that tie with the last one are kept too, which is common in 16 bits.
            return min(max(2 * sampling.top_k, 64), 2048)
        return 256 if sampling.top_p < 1 or sampling.min_p else 1

    def check(self) -> None:
        """Raises InputError for values that the types alone do not rule out."""
        for key, sampling in ("sampling", self.sampling), ("eval.sampling", self.eval_sampling):
            try:
                sampling.check()
            except ValueError as error:
                raise InputError(f"rl.{key}.{error}.") from None
        if self.sampling.seed is not None:
            raise InputError(
                "rl.sampling.seed would give every sample the same random numbers. "
                "Set rl.seed instead."
            )
        if self.rollout.fast_paths is not None:
            raise InputError(
                "rl.rollout.fast_paths is for an engine in a trainer of your own. "
                "Set rl.fast_paths instead."
            )
        check_algorithm(
            self.algorithm,
            group_size=self.sampling.n_samples_per_prompt,
            is_greedy=self.sampling.temperature <= 0 or self.sampling.top_k == 1,
            max_new_tokens=self.sampling.max_new_tokens,
            can_be_stale=self.max_staleness > 0,
        )
        # With `epochs`, the number of steps is known only once the data has been read.
        if not self.epochs:
            self.algorithm.check_warmup(self.steps)
        if self.sources:
            self._check_sources()

    def _check_sources(self) -> None:
        defaults = TaskSettings()
        for field in fields(TaskSettings):
            if getattr(self, field.name) != getattr(defaults, field.name):
                raise InputError(
                    f"With rl.sources, rl.{field.name} has no effect. Move it into a source."
                )
        names = [source.name for source in self.sources]
        for index, source in enumerate(self.sources):
            if not source.name or names.count(source.name) > 1:
                raise InputError(f"rl.sources.{index} needs a name of its own, for its metrics.")
            if source.weight is not None and not 0 < source.weight < math.inf:
                raise InputError(f"rl.sources.{index}.weight must be above 0; got {source.weight}.")
