"""Loads a run's models. Apart from the policy, each is loaded only if the algorithm needs it."""

import copy
import functools
import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from deepspeed.runtime.zero import GatheredParameters
from torch import Tensor, nn
from transformers import PreTrainedModel

from deepspeed_rl.checkpoint.progress import Progress
from deepspeed_rl.checkpoint.trained_names import read_trained_names
from deepspeed_rl.config.deepspeed_part import DeepSpeedSettings
from deepspeed_rl.config.reading import Config
from deepspeed_rl.config.settings import Settings
from deepspeed_rl.distributed import collectives, zero
from deepspeed_rl.errors import InputError, warn_once
from deepspeed_rl.memory.batch_plan import BatchPlan
from deepspeed_rl.memory.usage import free_bytes
from deepspeed_rl.model.attention import choose_stock_attention
from deepspeed_rl.model.inference_model import replicate
from deepspeed_rl.model.inspect.unused_weights import UnusedWeights, find_unused_weights
from deepspeed_rl.model.inspect.verification import (
    check_causal,
    verify_model,
    verify_model_with_images,
)
from deepspeed_rl.model.io.loading import (
    LoadedModel,
    ModelSource,
    fingerprint_weights,
    has_adapter,
    is_as_left_by_run,
    load_model,
)
from deepspeed_rl.model.io.saving import copy_to_cpu
from deepspeed_rl.model.io.tower import (
    check_tower_trains,
    find_tower_modules,
    freeze_tower,
    has_saved_tower_adapter,
)
from deepspeed_rl.model.limits import add_eos_ids
from deepspeed_rl.model.policy import ActionModel, Critic, Policy, Row
from deepspeed_rl.model.spec import ModelSpec
from deepspeed_rl.rollout.hybrid.engine import HybridEngineRollout
from deepspeed_rl.self_test.training import verify_training
from deepspeed_rl.trainer.learner import Learner, ModelEngine
from deepspeed_rl.trainer.setup.borrowed_model import BorrowedModel
from deepspeed_rl.trainer.setup.deepspeed_engine import build_engine
from deepspeed_rl.trainer.setup.teardown import Teardown
from deepspeed_rl.trainer.setup.weight_decay import choose_undecayed

logger = logging.getLogger(__name__)

# The untrained policy and its reference run the same operations, so their log-probabilities may
# differ by no more than this.
MAX_REFERENCE_GAP = 0.02

# Verifying a model on the device takes at most this multiple of the size of its weights.
VERIFICATION_MEMORY_FACTOR = 1.5


class Models:
    """The policy, and any critic, teacher and reference. All ranks build and call them together.

    Attributes:
        learners: The models that are trained: the policy, and the critic if there is one.
        teacher: The teacher, if it is a model of its own. `use_teacher` gives any teacher.
        frozen_reference: The reference, unless the policy serves as that or there is none.
        initial_fingerprint: A hash of the policy's weights as they were loaded.
        needs_initial_weights: True if a checkpoint alone cannot continue the run.
        is_aligned: The layout of the parameters; see `build_engine`.
        undecayed: For each learner, the names of the weights that weight decay spares.
    """

    def __init__(
        self,
        config: Config,
        model_source: ModelSource,
        deepspeed: DeepSpeedSettings,
        plan: BatchPlan,
        teardown: Teardown,
        progress: Progress,
        *,
        run_id: str,
        trains_on_rollouts: bool,
        trains_with_dropout: bool | None,
    ) -> None:
        rl = config.rl
        is_resumed = progress.start_weights is not None
        self.is_aligned = progress.is_aligned
        self.undecayed: dict[str, list[str]] = {}
        self._progress = progress
        self._config = config
        self._rl = rl
        self._model_source = model_source
        self._device = model_source.device
        self._deepspeed = deepspeed
        self._plan = plan
        self._trains_with_dropout = trains_with_dropout if trains_on_rollouts else True
        self._teardown = teardown
        self._run_id = run_id
        # A reference that was passed in keeps its moves, unless it is sharded.
        self._on_reference_move: Callable[[], None] | None = None
        # In a resumed run, the fingerprint decides whether these are the right weights.
        self._loads_strictly = rl.strict_load and not is_resumed

        self._is_split = deepspeed.stage == 3 and dist.get_world_size() > 1
        self._borrowed: BorrowedModel | None = None
        if not isinstance(model_source.source, str):
            self._borrowed = teardown.borrow(
                model_source.source, deepspeed.dtype, rl.lora, self._is_split
            )

        # The seed decides new adapters, and any weights that the model's files lack.
        torch.manual_seed(rl.seed)
        loaded = self._load(model_source.source)
        model = loaded.model
        _add_stop_tokens(model, model_source, rl)
        has_reference = rl.algorithm.needs_reference
        self.initial_fingerprint = collectives.run_on_rank0(
            lambda: self._fingerprint_start(model, run_id)
        )
        self.needs_initial_weights = bool(rl.lora) or has_reference or has_adapter(model)

        self.critic: Learner | None = None
        if rl.algorithm.advantage == "gae":
            self.critic = self._build_critic(model)
        self.teacher: ModelEngine | None = None
        if model_source.teacher is not None:
            self.teacher = self._build_other_model(model_source.teacher, "teacher")

        if rl.lora and not progress.checkpoint:
            _check_adapter_can_be_replaced(model, is_resumed)
        saved_names = self._read_saved_names("policy", model)
        self._loaded = apply_adapter(config, model_source, loaded, saved_names, _agree_on_unused)
        if not rl.train_tower:
            freeze_tower(model, model, bool(model_source.images), saved_names)
        elif not progress.checkpoint:
            # A run with a checkpoint could not follow the advice, because the key is fixed.
            check_tower_trains(model)
        loads_reference = has_reference and not model_source.skips_reference
        is_own_reference = loads_reference and model_source.reference is None
        has_reference_adapter = is_own_reference and self._prepare_reference_adapter()
        spec = verify_and_warn(model, model_source, "this model", rl.rollout.engine)
        self.frozen_reference: ModelEngine | None = None
        if loads_reference and model_source.reference is not None:
            self.frozen_reference = self._build_other_model(model_source.reference, "reference")
        elif loads_reference and not has_reference_adapter:
            self.frozen_reference = self._build_frozen_reference(model, spec)
        self.policy = self._build_policy(model, spec, trains_on_rollouts)
        if self._borrowed:
            self.policy.on_update = functools.partial(self._borrowed.keep_training, run_id)

        self.learners = [self.policy]
        if self.critic:
            self.learners.append(self.critic)
        if is_own_reference and model_source.reference_weights is None:
            self._check_reference()

    @property
    def user_model(self) -> PreTrainedModel:
        """The policy as users know it: transformers' model, or peft's wrapper around it."""
        return self._loaded.outer_model

    @contextmanager
    def use_reference(self) -> Iterator[ModelEngine]:
        """Yields the reference. By default that is the policy as it was at the start of the run."""
        if self.frozen_reference:
            yield self.frozen_reference
            return

        from deepspeed_rl.model.io.lora_reference import use_reference_adapter

        with use_reference_adapter(self.policy.engine.module.model):
            yield self.policy.engine

    def use_teacher(self) -> AbstractContextManager[ModelEngine]:
        """Yields the teacher of a run that has one. It may be the policy or the reference."""
        if self._rl.algorithm.teacher == "reference":
            return self.use_reference()
        return nullcontext(self.teacher or self.policy.engine)

    @torch.no_grad()
    def move_reference(self, share: float) -> None:
        """Mixes this share of the policy's weights into those of a reference that is a copy."""
        if not self.frozen_reference:
            raise InputError("A reference that is the model without its adapter cannot be moved.")
        if self._on_reference_move:
            self._on_reference_move()
        for target, source in zip(
            self.frozen_reference.parameters(), self.policy.engine.parameters(), strict=True
        ):
            weight = zero.gather_full_weight(source, self._device)
            with GatheredParameters([target], modifier_rank=0):
                target.data.lerp_(weight, share)

    def keep_training(self) -> None:
        """Lets a user's model keep what a checkpoint is about to put into it."""
        if self.policy.on_update:
            self.policy.on_update()

    def compute_fingerprint(self) -> str:
        """Returns a hash of the policy's current weights."""
        return fingerprint_weights(self._loaded.model)

    def copy_policy_to_cpu(self) -> Iterator[PreTrainedModel]:
        """Returns a copy to save. Only rank 0's copy has the weights.

        A model that is too large for one rank comes in several parts, and any other in one.
        """
        collectives.barrier()
        is_rank0 = dist.get_rank() == 0
        if not needs_sharded_loading(self._rl, self._model_source):
            return iter([copy_to_cpu(self._loaded, is_receiver=is_rank0)])

        from deepspeed_rl.model.io.sharded_loading import gather_in_parts

        merges_adapter = self._rl.lora and self._rl.lora.merge
        only_adapter = has_adapter(self._loaded.model) and not merges_adapter
        return gather_in_parts(self._loaded.outer_model, self._device, is_rank0, only_adapter)

    def unshard_user_model(self) -> None:
        """Refills the parameters of a model that was passed in, which ZeRO-3 has emptied.

        All ranks call it, at the end of the run.
        """
        model = self._loaded.model
        if not self._model_source.is_object or not _is_sharded(model):
            return
        collectives.barrier()
        whole_model = copy_to_cpu(LoadedModel(model, model), is_receiver=True)
        # Each weight gets one replacement, so that tied weights stay tied.
        replacements: dict[Tensor, Tensor] = {}
        for name, weight in whole_model.named_parameters(remove_duplicate=False):
            module_name, _, attribute = name.rpartition(".")
            module = model.get_submodule(module_name)
            if weight not in replacements:
                requires_grad = getattr(module, attribute).requires_grad
                replacements[weight] = torch.nn.Parameter(weight.to(self._device), requires_grad)
            setattr(module, attribute, replacements[weight])

    def _fingerprint_start(self, model: PreTrainedModel, run_id: str) -> str:
        """A model that is passed again may show that it has the weights of the run's start.

        Its adapter can have changed the fingerprint, though nothing else has been trained.
        """
        start_weights = self._progress.start_weights
        if self._rl.lora and start_weights and is_as_left_by_run(model, run_id):
            from deepspeed_rl.model.io import lora

            if not lora.trains_base_weights(model):
                return start_weights
        return fingerprint_weights(model)

    def _read_saved_names(self, learner_name: str, model: PreTrainedModel) -> set[str] | None:
        """Returns what the checkpoint has trained, if there is one and that may be in doubt."""
        checkpoint = self._progress.checkpoint
        if checkpoint is None or not (self._rl.lora or find_tower_modules(model)):
            return None
        return collectives.run_on_rank0(lambda: read_trained_names(checkpoint.path / learner_name))

    def _prepare_reference_adapter(self) -> bool:
        """Returns True if switching the policy's adapter gives the model as it started."""
        settings = self._rl.lora
        model = self._loaded.model
        if not has_adapter(model):
            return False

        from deepspeed_rl.model.io import lora, lora_reference

        if lora.trains_base_weights(model):
            return False
        weights = self._model_source.reference_weights
        is_base = isinstance(weights, str) or (settings and not settings.adapter)
        if not is_base:
            assert not isinstance(weights, str)
            lora_reference.add_reference_adapter(model, weights)
        return True

    def _build_policy(
        self, model: PreTrainedModel, spec: ModelSpec, trains_on_rollouts: bool
    ) -> Learner:
        rollout = self._rl.rollout
        # Only the hybrid engine records the experts that it chooses.
        records_experts = rollout.engine == HybridEngineRollout.name and rollout.routing_replay
        replays_experts = trains_on_rollouts and records_experts
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise InputError(
                "All of the model's weights are frozen, as peft's merge_and_unload leaves them. "
                "Call model.requires_grad_(True), or train an adapter."
            )
        module = Policy(model, spec, self._rl.fp32_head)
        dropout = None
        if has_adapter(model) and self._trains_with_dropout is None:
            _warn_of_idle_dropout(model, self._rl)
        elif has_adapter(model) and self._trains_with_dropout:
            from deepspeed_rl.model.io.lora_dropout import LoraDropout

            probability = self._rl.lora.options.get("lora_dropout") if self._rl.lora else None
            dropout = LoraDropout(module.model, self._rl.seed, self._device, probability)
        engine = self._build_engine(
            model, module, self._deepspeed.config, "policy", replays_experts, bool(dropout)
        )
        learner = Learner("policy", engine, self._plan.reduces_once)
        learner.dropout = dropout
        if spec.can_pack:
            module.head.kept_logit_rows = self._plan.kept_logits
        return learner

    def _build_critic(self, policy_model: PreTrainedModel) -> Learner:
        rl = self._rl
        if rl.algorithm.critic.model:
            path = self._config.model_path(rl.algorithm.critic.model)
            model = self._load(path, replaces_head=True).model
        else:
            model = self._copy_initial_policy(policy_model).model
        saved_names = self._read_saved_names("critic", model)
        if rl.lora:
            from deepspeed_rl.model.io import lora

            unused = _agree_on_unused(model, self._model_source)
            skipped = _find_unadapted_modules(
                rl, unused, model, model.base_model, saved_names or ()
            )
            lora.add_adapter(model, model, rl.lora, None, skipped)
        if not rl.train_tower:
            freeze_tower(model, model.base_model, bool(self._model_source.images), saved_names)
        module = Critic(model, verify_and_warn(model, self._model_source, "the critic"))
        engine = self._build_engine(model, module, self._deepspeed.critic_config, "critic")
        return Learner("critic", engine, self._plan.reduces_once)

    def _build_other_model(self, source: str | PreTrainedModel, role: str) -> ModelEngine:
        if not isinstance(source, str):
            borrowed = self._teardown.borrow(source, self._deepspeed.dtype, None, self._is_split)
            if role == "reference" and not self._is_split:
                self._on_reference_move = functools.partial(borrowed.keep_training, self._run_id)
        model = self._load(source).model.requires_grad_(False)
        spec = verify_and_warn(model, self._model_source, f"the {role}")
        module = Policy(model, spec, self._rl.fp32_head)
        return self._build_engine(model, module, self._deepspeed.config)

    def _build_frozen_reference(
        self, policy_model: PreTrainedModel, spec: ModelSpec
    ) -> ModelEngine:
        loaded = self._copy_initial_policy(policy_model)
        # A copy of the user's model has the adapter already.
        if self._rl.lora and not self._model_source.is_object:
            with torch.random.fork_rng([]):
                apply_adapter(self._config, self._model_source, loaded, None, _agree_on_unused)
        model = loaded.model.requires_grad_(False)
        weights = self._model_source.reference_weights
        if isinstance(weights, Mapping):
            for name, weight in weights.items():
                model.get_parameter(name).data.copy_(weight)
        module = Policy(model, spec, self._rl.fp32_head)
        return self._build_engine(model, module, self._deepspeed.config)

    def _build_engine(
        self,
        model: PreTrainedModel,
        module: ActionModel,
        deepspeed_config: dict[str, Any],
        learner_name: str | None = None,
        replays_experts: bool = False,
        has_dropout: bool = False,
    ) -> ModelEngine:
        """Tests the fast paths on `model`, and wraps `module`, which shares its weights."""
        compiled = verify_training(model, module.spec, self._device, self._rl, replays_experts)
        if learner_name == "policy":
            teacher = self.teacher or module
            if self._rl.algorithm.teacher == "reference":
                teacher = self.frozen_reference or module
            beta = self._rl.algorithm.divergence_beta
            if beta is not None:
                from deepspeed_rl.self_test.divergence import verify_divergence

                verify_divergence(module, teacher, beta, self._device, self._rl.fp32_head)
            self._plan.allow_for_fallbacks(module.spec.can_pack, teacher.spec.can_pack)
        undecayed: list[str] = []
        if learner_name:
            undecayed = self.undecayed[learner_name] = choose_undecayed(
                learner_name,
                module,
                deepspeed_config,
                self._progress.checkpoint,
                lambda: self._find_unused_parameters(model),
                self._model_source.undecayed if learner_name == "policy" else None,
            )
        self._teardown.add_module(module)
        engine = build_engine(
            module,
            deepspeed_config,
            compiled,
            checkpointed=self._plan.is_checkpointed,
            activation_offload=self._plan.activation_offload,
            aligned=self.is_aligned,
            undecayed=set(undecayed),
            has_dropout=has_dropout,
        )
        self._teardown.add_engine(engine)
        return engine

    def _find_unused_parameters(self, model: PreTrainedModel) -> set[nn.Parameter]:
        names = _agree_on_unused(model, self._model_source).parameters
        return {parameter for name, parameter in model.named_parameters() if name in names}

    def _load(self, source: str | PreTrainedModel, replaces_head: bool = False) -> LoadedModel:
        """Loads a model by its name, or takes the user's object, and puts it on the device."""
        model_source = self._model_source
        dtype = self._deepspeed.dtype
        is_passed = not isinstance(source, str)
        # Only the policy and its copies are quantized.
        quantization_device = (
            model_source.quantization_device if source is model_source.source else None
        )
        with_tower = bool(model_source.images)
        with shard_while_loading(self._rl, model_source, dtype):
            loaded = load_model(
                source, dtype, self._loads_strictly, replaces_head, with_tower, quantization_device
            )
        self._teardown.add_loaded(loaded, is_passed)

        # Under ZeRO-3, parameters stay mapped from their files until they are sharded one by one.
        if is_passed or not self._is_split:
            loaded.model.to(self._device)
        for buffer in loaded.model.buffers():
            buffer.data = buffer.data.to(self._device)
        return loaded

    def _copy_initial_policy(self, model: PreTrainedModel) -> LoadedModel:
        if self._model_source.is_object:
            duplicate = copy.deepcopy(model)
            self._teardown.add_model(duplicate)
            return LoadedModel(duplicate, duplicate)
        # Any weights that the files lack must be drawn as they were for the policy.
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(self._rl.seed)
            return self._load(self._model_source.source)

    @torch.no_grad()
    def _check_reference(self) -> None:
        """Checks that the policy equals its reference, as it must until a checkpoint is loaded."""
        collectives.barrier()
        rows = [Row(np.arange(4, 12), np.arange(8) > 0)]
        with torch.compiler.set_stance("force_eager"):
            logprobs = self.policy.engine(rows, self._device).logprobs
            with self.use_reference() as reference:
                reference_logprobs = reference(rows, self._device).logprobs
        gap = (logprobs - reference_logprobs).abs().max()
        # This form of the comparison also refuses NaN.
        if not gap <= MAX_REFERENCE_GAP:
            advice = ", or set rl.algorithm.kl_coef to 0" if self._rl.algorithm.kl_coef else ""
            raise InputError(
                f"Before any training, the policy and its reference differ by {float(gap):.3g} in "
                "log-probability, so the policy would be held to another model. Pass a model "
                f"without hooks or a merged adapter{advice}."
            )


def verify_and_warn(
    model: PreTrainedModel, model_source: ModelSource, title: str, engine_name: str = ""
) -> ModelSpec:
    """Finds out which fast paths the model can use, and warns if it needs the slow ones.

    Args:
        title: Names the model in the warning.
        engine_name: The rollout engine that will sample from the model, if any.
    """
    model = _get_whole_weights(model, model_source)
    spec = verify_model(model)
    if model_source.images and (spec.can_pack or not model_source.may_pad_images):
        return verify_model_with_images(model, spec, model_source.images)
    if not spec.can_pack:
        check_causal(model)
        fallback = "unpacked batches"
        if engine_name == HybridEngineRollout.name:
            fallback = "the 'hf' engine and unpacked batches"
        logger.warning(
            "Falling back to %s, which are slower, for %s: %s.",
            fallback,
            title,
            spec.unsupported_reason,
        )
    return spec


def _get_whole_weights(model: PreTrainedModel, model_source: ModelSource) -> PreTrainedModel:
    """Returns a form of the model that can run without DeepSpeed, on the device if it fits."""
    device = model_source.device
    if _is_sharded(model) and not model_source.is_object:
        from deepspeed_rl.model.io.sharded_loading import build_probe_model

        return build_probe_model(model, device)
    if model.device == device:
        return model
    weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
    if VERIFICATION_MEMORY_FACTOR * weight_bytes >= free_bytes(device):
        device = model.device
    replica = replicate(model, choose_stock_attention(model), lambda weight: weight.data.to(device))
    return replica.to(device)


def _find_unused_weights(model: PreTrainedModel, model_source: ModelSource) -> UnusedWeights:
    return find_unused_weights(_get_whole_weights(model, model_source), model_source.images)


def _agree_on_unused(model: PreTrainedModel, model_source: ModelSource) -> UnusedWeights:
    """Returns rank 0's finding. ZeRO needs the same adapters and parameter groups on all ranks."""
    if _is_sharded(model):
        # All ranks must take part in gathering the weights.
        model = _get_whole_weights(model, model_source)
    return collectives.run_on_rank0(lambda: _find_unused_weights(model, model_source))


def _find_unadapted_modules(
    rl: Settings,
    unused: UnusedWeights,
    model: PreTrainedModel,
    root: nn.Module,
    saved_names: Collection[str],
) -> set[nn.Module]:
    """Returns the modules that get no new adapter: a frozen tower, and what the run never uses.

    Those that have an adapter in a checkpoint get one again. It names weights as `root` does.
    """
    skipped = set()
    if not (rl.train_tower or has_saved_tower_adapter(model, root, saved_names)):
        skipped = find_tower_modules(model)
    saved = {parameter_name.partition(".lora_")[0] for parameter_name in saved_names}
    saved |= {parameter_name.partition(".modules_to_save.")[0] for parameter_name in saved_names}
    adapted = {module for name, module in root.named_modules() if name in saved}
    for name in unused.blocks:
        block = set(model.get_submodule(name).modules())
        if block.isdisjoint(adapted):
            skipped |= block
    return skipped


def _is_sharded(model: PreTrainedModel) -> bool:
    return any(zero.is_sharded(parameter) for parameter in model.parameters())


def needs_sharded_loading(rl: Settings, model_source: ModelSource) -> bool:
    """True if the model may be too large for one rank. One that was passed in has fitted."""
    return rl.rollout.tensor_parallel > 1 and not model_source.is_object


def shard_while_loading(
    rl: Settings, model_source: ModelSource, dtype: torch.dtype
) -> AbstractContextManager[None]:
    """Returns a context in which a rank keeps only its shard of each weight, if that is needed."""
    if not needs_sharded_loading(rl, model_source):
        return nullcontext()

    from deepspeed_rl.model.io.sharded_loading import keep_only_shards

    return keep_only_shards(dtype, model_source.limits.vocab_size)


def _check_adapter_can_be_replaced(model: PreTrainedModel, is_restarted: bool) -> None:
    """A run that has no checkpoint starts again with a new adapter. That resets no biases."""
    from deepspeed_rl.model.io import lora

    if not has_adapter(model) or lora.is_adapter_as_added(model):
        return
    if not is_restarted or lora.trains_base_weights(model):
        raise InputError(
            "The model has an adapter, which rl.lora would replace. "
            "Remove rl.lora to train that one."
        )


def _warn_of_idle_dropout(model: PreTrainedModel, rl: Settings) -> None:
    adapter_configs = getattr(model, "peft_config", {}).values()
    is_set = rl.lora and rl.lora.options.get("lora_dropout")
    if is_set or any(getattr(each, "lora_dropout", 0) for each in adapter_configs):
        warn_once(
            "The adapter's lora_dropout has no effect: "
            "with dropout, the trained model would not be the one that sampled."
        )


def _add_stop_tokens(model: PreTrainedModel, model_source: ModelSource, rl: Settings) -> None:
    known = model.generation_config.eos_token_id
    add_eos_ids(model.generation_config, model_source.stop_ids)
    if rl.lora and not rl.lora.merge and model.generation_config.eos_token_id != known:
        warn_once(
            "The base model does not stop at every token that ends the trained replies, and "
            "transformers takes no generation settings from an adapter's folder. Set "
            "rl.lora.merge, or pass generate() the GenerationConfig that is saved with the adapter."
        )


def apply_adapter(
    config: Config,
    model_source: ModelSource,
    loaded: LoadedModel,
    saved_names: Collection[str] | None = None,
    find_unused: Callable[[PreTrainedModel, ModelSource], UnusedWeights] = _find_unused_weights,
) -> LoadedModel:
    """Returns the model with the adapter to train: that of `rl.lora`, or its own, or none.

    Args:
        saved_names: The weights of the checkpoint that will be loaded, if any. If it has an
            adapter on a tower or on unused layers, the model gets one too.
        find_unused: By default this process decides alone, as it must for an export.
    """
    settings = config.rl.lora
    outer_model, model = loaded
    if not settings and not has_adapter(model):
        return loaded

    from deepspeed_rl.model.io import lora

    if not settings:
        return LoadedModel(lora.adopt_user_adapter(outer_model, model), model)
    adapter_path = settings.adapter and config.model_path(settings.adapter)
    if lora.find_peft_model(outer_model):
        outer_model = outer_model.get_base_model()
    skipped: set[nn.Module] = set()
    if not adapter_path:
        unused = find_unused(model, model_source)
        skipped = _find_unadapted_modules(config.rl, unused, model, model, saved_names or ())
    peft_model = lora.add_adapter(outer_model, model, settings, adapter_path, skipped)
    return LoadedModel(peft_model, model)
