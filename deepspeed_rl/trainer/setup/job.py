"""A job is all that is known of a run before its weights load: config, tokenizer, data, rewards."""

import dataclasses
import functools
import json
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from deepspeed_rl.checkpoint import export, identity
from deepspeed_rl.checkpoint.store import Checkpoint, Checkpoints
from deepspeed_rl.checkpoint.update_size import UPDATE_SIZE_KEY, keep_update_size
from deepspeed_rl.config import run_copy
from deepspeed_rl.config.algorithm import FEEDBACK_FIELD
from deepspeed_rl.config.deepspeed_part import BATCH_KEYS, DeepSpeedSettings, resolve_deepspeed
from deepspeed_rl.config.reading import Config
from deepspeed_rl.config.settings import Settings
from deepspeed_rl.distributed import collectives
from deepspeed_rl.errors import InputError, warn_once
from deepspeed_rl.memory.holdings import Cluster
from deepspeed_rl.memory.plan import MemoryPlan, Work
from deepspeed_rl.model.inference_model import find_language_model
from deepspeed_rl.model.io.loading import (
    TRUSTED_MODELS,
    LoadedModel,
    ModelSource,
    has_vision_tower,
    load_config,
    load_tokenizer,
)
from deepspeed_rl.model.limits import ModelLimits
from deepspeed_rl.monitoring.folder import RunFolder
from deepspeed_rl.plugins import get_object_name, import_integration, load_object
from deepspeed_rl.redaction import digest_secrets, remember_secrets
from deepspeed_rl.rewards.factory import RewardContext
from deepspeed_rl.rewards.functions import FunctionScorer
from deepspeed_rl.rewards.reward import collect_scorers, parse_reward_entries
from deepspeed_rl.rewards.scorer import Scorer
from deepspeed_rl.rollout.base import RolloutEngine
from deepspeed_rl.rollout.factory import is_vllm, resolve_engine_class
from deepspeed_rl.seeds import derive_seed
from deepspeed_rl.tokenization.vocabulary import Vocabulary
from deepspeed_rl.trainer.algorithm import Algorithm, AlgorithmFactory
from deepspeed_rl.trainer.setup import job_checks
from deepspeed_rl.trainer.setup.demands import find_evaluation_demand, find_step_demand
from deepspeed_rl.trainer.setup.idle_settings import (
    RunFeatures,
    find_idle_settings,
    refuse_idle_settings,
)
from deepspeed_rl.trainer.setup.models import apply_adapter
from deepspeed_rl.workflows.sources import Source, SourceContext, UserObjects, build_sources

if TYPE_CHECKING:
    from deepspeed_rl.curriculum.sampler import Sampler
    from deepspeed_rl.data.lazy_image_reader import LazyImageReader
    from deepspeed_rl.trainer.supervised.epochs import EpochPlan
    from deepspeed_rl.trainer.supervised.job import SupervisedJob
    from deepspeed_rl.trainer.teacher_context import TeacherContext

# DeepSpeed's "auto" sizes follow from the hidden size. This stands in where a model names none.
DEFAULT_HIDDEN_SIZE = 1024


@dataclass(frozen=True)
class Job:
    """A run whose config and data have been checked. `prepare_job` makes it."""

    config: Config
    model_source: ModelSource
    vocabulary: Vocabulary
    deepspeed: DeepSpeedSettings
    algorithm: Algorithm
    engine_class: type[RolloutEngine]
    sources: list[Source]
    tool_parser: Callable[..., Any] | None
    cluster: Cluster
    # With these ranks a stored run can only be exported, for this reason.
    rank_error: InputError | None = None
    # This is what SFT and DPO do in another way than RL.
    supervised: "SupervisedJob | None" = None
    # This is a user's own, from `rl.sampler` or from Python.
    sampler: "Sampler | None" = None
    teacher_context: "TeacherContext | None" = None

    @property
    def chooses_rows(self) -> bool:
        """True with the curriculum, or a user's sampler."""
        return bool(self.config.rl.curriculum) or self.sampler is not None

    @property
    def evaluates(self) -> bool:
        """True if there is held-out data."""
        return any(source.evaluates for source in self.sources)

    @property
    def scorers(self) -> list[Scorer]:
        """The reward functions and reward models of all data sources."""
        return collect_scorers(source.reward for source in self.sources)

    @functools.cached_property
    def folder(self) -> RunFolder:
        return RunFolder(self.config.rl.output_dir)

    @functools.cached_property
    def checkpoints(self) -> Checkpoints:
        settings = self.config.rl.checkpoint
        return Checkpoints(self.folder, settings.keep, settings.best or self._choose_best_metric())

    def _choose_best_metric(self) -> str:
        """Returns the metric that marks the best checkpoint, unless the config names one."""
        if not self.evaluates:
            # Ranks have the same mean in every step, so a penalty beside them would decide alone.
            has_ranks = any(source.reward and source.reward.rank_weights for source in self.sources)
            return "" if has_ranks else "reward/mean"
        if not any(source.eval_sets for source in self.sources):
            return "eval/loss"
        names = self.config.rl.eval.pass_on_names
        if not names:
            return "eval/reward"
        rewards = [source.reward for source in self.sources if source.eval_sets]
        if all(reward and reward.weights.keys() & names == {names[0]} for reward in rewards):
            return f"eval/reward/{names[0]}"
        return "eval/score"

    def plan_memory(self, trains: bool = True, **options: Any) -> MemoryPlan:
        """Plans a rank's memory, for training or only evaluating. `options` go to `MemoryPlan`."""
        rl = self.config.rl
        if self.rank_error and (trains or self.cluster.ranks % rl.rollout.tensor_parallel):
            raise self.rank_error
        if self.supervised:
            step = self.supervised.find_step_demand(rl, self.model_source.limits.context)
        else:
            step = find_step_demand(rl, self.sources)
        work = Work(
            step=step,
            evaluation=find_evaluation_demand(rl, self.sources),
            reward_model_bytes=sum(scorer.weight_bytes() for scorer in self.scorers),
            trains=trains,
        )
        return MemoryPlan(
            self.config, self.model_source, self.deepspeed, self.cluster, work, **options
        )

    def load_trained_model(self, checkpoint: Checkpoint) -> LoadedModel:
        return export.load_checkpoint_model(
            self.config, self.model_source, self.identity, self.folder, checkpoint, apply_adapter
        )

    def resolve_config(self) -> dict[str, Any]:
        """Returns the config as JSON values, with every default filled in."""
        rl = dataclasses.asdict(self.config.rl)
        rl["model"] = self.model_source.name
        for block, source in zip(rl["sources"] or [rl], self.sources, strict=True):
            block["reward"] = _describe_rewards(source)
        batch_sizes = {key: self.config.deepspeed.get(key, "auto") for key in BATCH_KEYS}
        return self.deepspeed.config | batch_sizes | {"rl": rl}

    def build_run_copy(self) -> dict[str, Any]:
        """Returns the content of the run's config.json."""
        config = self.config
        resolved = self.resolve_config()
        resolved["rl"]["origin"] = dataclasses.asdict(config.origin)
        if config.rl.model and config.model_path(config.rl.model) == self.model_source.name:
            # Unlike the path that was found, this one is right in any working directory.
            resolved["rl"]["model"] = config.rl.model
        return run_copy.build_run_copy(resolved, config.deepspeed)

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        """What tells this run from another: its settings, and hashes of the files that they name.

        The keys are stored with the run, and appear in messages about what has changed.
        """
        rl = self.config.rl
        resolved = self.resolve_config()
        entries = dict(identity.flatten(resolved | {"rl": rl}, ""))
        if not rl.sources:
            entries.update(identity.flatten(resolved["rl"]["reward"], "rl.reward"))
        for index, block in enumerate(resolved["rl"]["sources"]):
            entries.update(identity.flatten(block["reward"], f"rl.sources.{index}.reward"))
            entries[f"rl.sources.{index}.weight"] = block["weight"] or 1.0
        for key, value in entries.items():
            # In RL, null acts as false, which is what earlier releases have stored.
            if key.endswith(".data.apply_chat_template"):
                entries[key] = bool(value)
        entries["precision"] = self.deepspeed.precision
        entries["zero_optimization.stage"] = self.deepspeed.stage
        entries[UPDATE_SIZE_KEY] = self.deepspeed.update_size
        entries |= self._identify_model()
        for source in self.sources:
            entries |= _identify_source(source)
        if self.supervised:
            entries |= self.supervised.identity
        return digest_secrets(entries)

    def _identify_model(self) -> dict[str, object]:
        rl = self.config.rl
        name = self.model_source.name
        template_hash = derive_seed(str(self.model_source.tokenizer.chat_template))
        entries: dict[str, object] = {
            "rl.model": os.path.realpath(name) if os.path.isdir(name) else name,
            "rl.images": bool(self.model_source.images),
            "rl.model's chat template": f"{template_hash:016x}",
            "the starting adapter": None,
        }
        if rl.lora and rl.lora.adapter:
            from deepspeed_rl.model.io.lora import hash_adapter_files

            entries["the starting adapter"] = hash_adapter_files(
                self.config.model_path(rl.lora.adapter)
            )
        if self.model_source.is_object and not rl.lora and rl.algorithm.needs_reference:
            from deepspeed_rl.model.io.lora import fingerprint_adapter

            # An adapter that came with the model is part of the reference.
            entries["rl.lora.given"] = fingerprint_adapter(
                find_language_model(self.model_source.source)
            )
        return entries


def _identify_source(source: Source) -> dict[str, object]:
    title = source.title
    entries: dict[str, object] = {
        f"the rows of {title}": source.table and source.table.fingerprint()
    }
    if source.table:
        for column, fingerprint in source.table.other_fingerprints().items():
            entries[f"rl.data: the hash of the column {column!r} of {title}"] = fingerprint
    entries[f"the rewards of {title}"] = source.reward and list(source.reward.weights)
    return entries


def _describe_rewards(source: Source) -> list[dict[str, object]] | None:
    """Returns a data source's rewards as a config would list them."""
    if not source.reward:
        return None
    blocks = []
    for entry in parse_reward_entries(source.reward_spec):
        name = entry.name
        if not isinstance(name, str):
            # A function gets its module too, since its bare name might be a built-in reward's.
            module = getattr(name, "__module__", "__main__")
            name = f"{module}:{get_object_name(name)}"
        # From Python an argument may be any object. The run's identity has a hash of it.
        args = json.dumps(entry.args, skipkeys=True, default=lambda value: type(value).__name__)
        blocks.append(vars(entry) | {"name": name, "args": json.loads(args)})
    return blocks or None


def prepare_job(
    config: Config,
    model: "str | os.PathLike[str] | PreTrainedModel | None",
    tokenizer: PreTrainedTokenizerBase | None,
    objects: UserObjects,
    cluster: Cluster | None = None,
    make_algorithm: AlgorithmFactory = Algorithm,
    teacher: PreTrainedModel | None = None,
) -> Job:
    """Reads the model's config, its tokenizer and the data, and checks them against the config.

    Args:
        config: The run's config.
        model: If given, it replaces `rl.model`.
        tokenizer: If given, this tokenizer or processor replaces the model's own.
        objects: The user's data, rewards and workflows, which replace those of the config.
        cluster: For a dry run, the ranks and GPUs to plan for instead of the present ones.
        make_algorithm: Makes the algorithm from its settings.
        teacher: If given, it replaces the model that `rl.algorithm.teacher` names.
    """
    cluster = cluster or Cluster(collectives.get_world_size())
    device = collectives.get_local_device()
    if cluster.gpu_gib and config.deepspeed.get("bf16") == {"enabled": "auto"}:
        # A dry run for other GPUs assumes that they have bf16, unless it knows the card.
        has_fp16 = config.deepspeed.get("fp16", {}).get("enabled") is True
        has_bf16 = not has_fp16 and (not cluster.card or cluster.card.has_bf16)
        deepspeed_config = config.deepspeed | {"bf16": {"enabled": has_bf16}}
        config = dataclasses.replace(config, deepspeed=deepspeed_config)
    remember_secrets(objects.reward)
    config = job_checks.record_passed_objects(config, objects)
    rl = config.rl
    algorithm = make_algorithm(rl, config.folder)
    engine_class = resolve_engine_class(rl.rollout, config.folder)

    # The model and its tokenizer.
    model, name, model_config = _find_model(config, model)
    images = _prepare_images(name, model_config, tokenizer, rl)
    tokenizer = _find_tokenizer(name, tokenizer)
    if images:
        tokenizer = images.add_chat_template(tokenizer)
    vocabulary = Vocabulary(tokenizer)
    limits = ModelLimits.from_config(model_config, tokenizer)
    hidden_size = getattr(model_config.get_text_config(), "hidden_size", DEFAULT_HIDDEN_SIZE)
    deepspeed, rank_error = _fit_to_ranks(config, cluster.ranks, device, hidden_size)
    is_4bit = job_checks.check_quantization(rl, deepspeed, model, model_config)
    job_checks.check_quantized_teacher_and_critic(config, deepspeed, teacher is not None)
    if is_vllm(engine_class):
        from deepspeed_rl.rollout.backends.vllm_settings import configure_vllm

        configure_vllm(rl)
    limits = job_checks.check_teacher_and_critic(config, limits, tokenizer, teacher is not None)
    if teacher is not None:
        language_model = job_checks.check_given_model(teacher, "teacher", model, deepspeed)
        limits = job_checks.check_loaded_teacher(rl, language_model, limits, tokenizer)
    stored_identity = _read_stored_identity(rl)
    try:
        job_checks.check_lora(config, model, is_4bit)
    except InputError as error:
        # An earlier release has accepted more, and a run cannot change its adapter.
        if not _began_with_same_adapter(rl, stored_identity):
            raise
        warn_once(f"{error} The run began with it, and goes on.")

    # The data, with its rewards and workflows.
    reward_context = RewardContext(
        vocabulary,
        device,
        config.folder,
        rl.steps,
        rl.sampling.max_new_tokens,
        rl.reward_workers,
        rl.reward_timeout,
        rl.reward_timeout_score,
        rl.strict_load,
        rl.sandbox,
        explains=rl.algorithm.has_context_field(FEEDBACK_FIELD),
    )
    source_context = SourceContext(
        rl, config.folder, vocabulary, limits, reward_context, stored_identity, images
    )
    sources = build_sources(objects, source_context)
    sampler = None
    chooses_rows = bool(rl.curriculum or rl.sampler) or objects.sampler is not None
    if chooses_rows:
        from deepspeed_rl.curriculum.checks import prepare_sampler

        sampler = prepare_sampler(config, objects.sampler, sources)
    job_checks.check_pass_rule(rl.eval, sources, chooses_rows)
    job_checks.warn_of_unevaluated_ranks(sources)
    supervised = None
    if rl.algorithm.is_supervised:
        supervised = _build_supervised_job(rl, sources, stored_identity)
    if rl.epochs:
        epoch_plan = supervised.epoch_plan if supervised else None
        config = _convert_epochs_to_steps(config, sources, rl.epochs, epoch_plan)
        # The scheduler's "auto" values depend on the number of steps.
        epoch_rows = epoch_plan.rows if epoch_plan else None
        deepspeed, rank_error = _fit_to_ranks(
            config, cluster.ranks, device, hidden_size, epoch_rows
        )
    tool_parser = None
    if rl.tool_parser:
        tool_parser = load_object(rl.tool_parser, config.folder, "rl.tool_parser")
    job_checks.check_tool_calls(sources, tokenizer, tool_parser)
    job_checks.check_auxiliary_models(config)
    if rl.ray:
        import_integration("ray.runners").import_ray(rl.ray.address)

    # Only the data has shown whether the run has images.
    image_reader = images.get_reader_if_used() if images else None
    if image_reader:
        job_checks.check_image_support(config, teacher, image_reader.processor)
    stop_ids = supervised.stop_ids if supervised else ()
    if objects.conventions:
        # The other trainer's saved model stops where its samples did.
        stop_ids = tuple(rl.sampling.eos_token_ids or ())
    model_source = ModelSource(
        model, name, tokenizer, limits, device, image_reader, is_4bit, stop_ids
    )
    if rl.algorithm.teacher_model:
        model_source = model_source._replace(
            teacher=teacher or config.model_path(rl.algorithm.teacher_model),
            evaluates_teacher=algorithm.evaluates_teacher,
        )
    if rl.algorithm.reference:
        model_source = model_source._replace(reference=config.model_path(rl.algorithm.reference))
    if supervised and supervised.has_reference_logprobs:
        model_source = model_source._replace(skips_reference=True)
    # A plain forward without images skips the tower, for which the other ranks would wait.
    if supervised and supervised.has_processed_images and cluster.ranks == 1:
        model_source = model_source._replace(may_pad_images=True)
    job = Job(
        config,
        model_source,
        vocabulary,
        deepspeed,
        algorithm,
        engine_class,
        sources,
        tool_parser,
        cluster,
        rank_error,
        supervised,
        sampler,
        _build_teacher_context(rl, sources, vocabulary, model_source),
    )
    features = RunFeatures(sources, objects, tokenizer, image_reader is not None, chooses_rows)
    idle_settings = find_idle_settings(config, features)
    if idle_settings:
        refuse_idle_settings(idle_settings, job.identity, stored_identity)
    return job


def _build_teacher_context(
    rl: Settings, sources: list[Source], vocabulary: Vocabulary, model_source: ModelSource
) -> "TeacherContext | None":
    if rl.algorithm.teacher_context is None:
        return None

    from deepspeed_rl.trainer.teacher_context import TeacherContext

    return TeacherContext(rl, sources, vocabulary, model_source)


def _build_supervised_job(
    rl: Settings, sources: list[Source], stored_identity: dict[str, Any]
) -> "SupervisedJob":
    from deepspeed_rl.trainer.supervised.given_batches import GivenBatchesJob
    from deepspeed_rl.trainer.supervised.job import SupervisedJob
    from deepspeed_rl.workflows.sources.given_batches import BatchesSource

    if isinstance(sources[0], BatchesSource):
        return GivenBatchesJob(sources[0])
    manifest = Checkpoints(RunFolder(rl.output_dir), 0, "").read_latest_manifest()
    return SupervisedJob(rl, sources, stored_identity, manifest)


def _fit_to_ranks(
    config: Config,
    world_size: int,
    device: torch.device,
    hidden_size: int,
    epoch_rows: int | None = None,
) -> tuple[DeepSpeedSettings, InputError | None]:
    """Resolves the DeepSpeed part, and checks the settings that depend on the number of ranks.

    One process must be able to export any stored run. It gets the error back, to raise later.
    """
    config = keep_update_size(config, world_size)
    try:
        deepspeed = resolve_deepspeed(config, world_size, device, hidden_size, epoch_rows)
        if config.rl.rollout.tensor_parallel > 1:
            job_checks.check_tensor_parallel(config.rl, deepspeed, world_size)
        return deepspeed, None
    except InputError as error:
        if world_size > 1 or not _read_stored_identity(config.rl):
            raise
        blocks = config.deepspeed | dict.fromkeys(BATCH_KEYS, "auto")
        config = dataclasses.replace(config, deepspeed=blocks)
        return resolve_deepspeed(config, world_size, device, hidden_size), error


def _find_model(
    config: Config, model: "str | os.PathLike[str] | PreTrainedModel | None"
) -> "tuple[str | PreTrainedModel, str, PreTrainedConfig]":
    """Returns what to load (a path, a name on the Hub or an object), its name and its config."""
    if model is None:
        model = config.rl.model
    if model is None:
        raise InputError(
            "rl.model is missing. Set it to a model's folder, or its name on the Hugging Face Hub."
        )
    if not isinstance(model, str | os.PathLike):
        model_config = find_language_model(model).config
        return model, model_config.name_or_path, model_config
    name = config.model_path(model)
    if config.rl.trust_remote_code:
        TRUSTED_MODELS.add(name)
    else:
        TRUSTED_MODELS.discard(name)
    return name, name, load_config(name)


def _prepare_images(
    model_name: str,
    model_config: PreTrainedConfig,
    processor: PreTrainedTokenizerBase | None,
    rl: Settings,
) -> "LazyImageReader | None":
    """Returns None for a model that takes only text, unless the config asks for images."""
    if not (has_vision_tower(model_config) or rl.images or rl.train_tower):
        return None

    from deepspeed_rl.data.lazy_image_reader import LazyImageReader

    return LazyImageReader(model_name, model_config, processor, rl)


def _find_tokenizer(
    model_name: str, given: PreTrainedTokenizerBase | None
) -> PreTrainedTokenizerBase:
    if given is not None:
        # A processor has its tokenizer inside.
        return getattr(given, "tokenizer", given)
    if not model_name:
        raise InputError(
            "The model does not say where its tokenizer is. Pass Trainer(..., tokenizer=...)."
        )
    return load_tokenizer(model_name)


def _read_stored_identity(rl: Settings) -> dict[str, Any]:
    """Returns the identity of the run in the output folder, or {} if none has trained there."""
    folder = RunFolder(rl.output_dir)
    has_trained = Checkpoints(folder, 0, "").list_steps() or folder.final.exists()
    if not has_trained:
        return {}
    record = folder.read_record() or {}
    return record.get("settings", {})


def _began_with_same_adapter(rl: Settings, stored_identity: dict[str, Any]) -> bool:
    """True if the stored run has all the settings that decide which adapters are refused."""
    settings = dict(identity.flatten(rl, "rl"))
    changes = identity.find_changes(stored_identity, stored_identity | digest_secrets(settings))
    deciding = ("rl.lora", "rl.quantization", "rl.rollout.tensor_parallel")
    # Another path is no other adapter, which its hash shows.
    keys = changes.keys() - {"rl.lora.merge", "rl.lora.adapter"}
    return bool(stored_identity) and not any(key.startswith(deciding) for key in keys)


def _convert_epochs_to_steps(
    config: Config, sources: list[Source], epochs: float, epoch_plan: "EpochPlan | None"
) -> Config:
    """Returns the config with `rl.steps` set, and tells the reward functions that number.

    With an `epoch_plan` no step has rows of two epochs, so each epoch's last step may be short.
    """
    num_rows = 0
    for source in sources:
        if source.stream or not source.table:
            raise InputError("rl.epochs needs rows that can be counted. Set rl.steps instead.")
        num_rows += len(source.table) - len(source.table.overlong)
    if epoch_plan:
        steps_per_epoch = math.ceil(epoch_plan.rows / config.rl.prompts_per_step)
        steps = max(1, math.ceil(epochs * steps_per_epoch) + epoch_plan.extra_steps)
    else:
        steps = math.ceil(epochs * num_rows / config.rl.prompts_per_step)
    if "rl.steps" in config.written_keys and config.rl.steps != steps:
        raise InputError(
            f"rl.steps is {config.rl.steps}, and rl.epochs makes {steps} steps. Remove one."
        )
    config.rl.algorithm.check_warmup(steps)
    for scorer in collect_scorers(source.reward for source in sources):
        if isinstance(scorer, FunctionScorer):
            scorer.signature.max_steps = steps
    return dataclasses.replace(config, rl=dataclasses.replace(config.rl, steps=steps))
