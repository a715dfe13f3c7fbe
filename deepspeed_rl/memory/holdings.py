"""The models of a run, and the memory that they hold from its start to its end."""

import math
from typing import Any, NamedTuple

import torch

from deepspeed_rl.config.deepspeed_part import DeepSpeedSettings
from deepspeed_rl.config.reading import Config
from deepspeed_rl.machine.cards import CardSpec
from deepspeed_rl.memory.optimizer import OptimizerMemory, Sharding
from deepspeed_rl.memory.shapes import FP32, ModelShapes, find_shapes
from deepspeed_rl.memory.usage import OutOfMemory, format_bytes, free_bytes, ranks_on_this_machine
from deepspeed_rl.model.inference_model import find_language_model
from deepspeed_rl.model.io.loading import ModelSource, has_adapter
from deepspeed_rl.model.io.quantization import count_saved_bytes
from deepspeed_rl.model.io.quantized_formats import FOUR_BITS, get_format

GIB = 2**30
# On a GPU, cuBLAS has a workspace for each stream and thread, and the allocator rounds up.
SMALL_BUFFERS = 192 << 20


class Cluster(NamedTuple):
    ranks: int
    # This is set to plan for cards that this machine does not have.
    gpu_gib: float | None = None
    card: CardSpec | None = None


class Holdings:
    """The weights and optimizer states of all the run's models, in bytes on one rank."""

    def __init__(
        self,
        config: Config,
        model_source: ModelSource,
        deepspeed: DeepSpeedSettings,
        cluster: Cluster,
        trains: bool,
        reward_model_bytes: int,
    ) -> None:
        self.rl = config.rl
        self.deepspeed = deepspeed
        self.cluster = cluster
        self.trains = trains
        self.on_gpu = bool(cluster.gpu_gib) or model_source.device.type == "cuda"
        self.number_bytes = deepspeed.dtype.itemsize
        self.policy = find_shapes(model_source.source, deepspeed.dtype, bool(model_source.images))
        self.is_quantized = model_source.is_quantized

        self.tensor_parallel = self.rl.rollout.tensor_parallel
        self.sharding = Sharding(deepspeed, cluster.ranks, self.on_gpu)
        if not trains and (model_source.is_object or self.tensor_parallel == 1):
            # Evaluation then loads the model whole.
            self.tensor_parallel = 1
            unsharded = deepspeed._replace(config=deepspeed.config | {"zero_optimization": {}})
            self.sharding = Sharding(unsharded, cluster.ranks, self.on_gpu)

        self.by_name = {"weights": 0, "optimizer": 0}
        self.shapes_by_name: dict[str, ModelShapes] = {}
        self.offloaded = 0
        self.optimizers: list[OptimizerMemory] = []  # the policy's, then the critic's
        self.auxiliary_token_bytes = 0  # of all auxiliary models' caches
        self._add_models(config, model_source)
        self.host_copy, originals = self._count_kept_weights() if model_source.is_object else (0, 0)
        if originals and not self.on_gpu:
            # The run's own weights come on top of them, in the same memory.
            self.by_name["originals"] = originals
        if reward_model_bytes:
            self.by_name["reward models"] = reward_model_bytes

        limit = self.rl.memory_limit_gb * GIB if self.rl.memory_limit_gb else math.inf
        free = self._find_free_bytes(model_source)
        self.available = int(min(free, limit))
        self.is_limited = limit <= free

    @property
    def gradients(self) -> int:
        return max(optimizer.gradients for optimizer in self.optimizers) if self.trains else 0

    @property
    def total(self) -> int:
        """Weights, the optimizer's states, and the buffers that DeepSpeed and torch never free."""
        size = sum(self.by_name.values())
        if self.trains:
            size += sum(optimizer.resident for optimizer in self.optimizers)
        if self.on_gpu:
            size += SMALL_BUFFERS
        return size

    @property
    def loading_peak(self) -> int:
        """Model verification has whole weights on the GPU if they fit, and one of them in fp32."""
        weights = self.policy.spec.num_parameters * self.number_bytes - self._quantization_savings
        if self.sharding.gathers_weights and (
            self.tensor_parallel > 1 or 1.5 * weights > self.available
        ):
            weights = self.by_name["weights"]
        return weights + self.policy.largest_parameter * FP32 + SMALL_BUFFERS

    def require(self, what: str, needed: int, advice: str) -> None:
        """Raises OutOfMemory unless so many bytes are available."""
        if needed > self.available:
            available = format_bytes(self.available)
            if self.is_limited:
                available += " under rl.memory_limit_gb"
            raise OutOfMemory(
                f"{what} need {format_bytes(needed)} on each rank, which has {available}. {advice}."
            )

    @property
    def _quantization_savings(self) -> int:
        if not self.is_quantized:
            return 0
        return count_saved_bytes(self.policy.skeleton, self.number_bytes)

    def _add_models(self, config: Config, model_source: ModelSource) -> None:
        algorithm = self.rl.algorithm
        dtype = self.deepspeed.dtype
        lora = self.rl.lora
        adapter = self._count_new_adapter(self.policy)
        if lora and lora.adapter:
            from deepspeed_rl.model.io.lora_options import count_saved_weights

            per_rank = self.policy.spec.lora_parameters_per_rank
            adapter = count_saved_weights(config.model_path(lora.adapter), per_rank)
        self._add_model("weights", self.policy, adapter, self.deepspeed.config)
        if not model_source.skips_reference:
            self._add_reference(config, model_source, adapter)
        teacher = model_source.teacher
        if teacher is not None and (self.trains or model_source.evaluates_teacher):
            self._add_model("teacher", find_shapes(teacher, dtype, bool(model_source.images)))
        if self.trains and algorithm.advantage == "gae":
            name = algorithm.critic.model
            critic = find_shapes(config.model_path(name), dtype) if name else self.policy
            self._add_model(
                "critic", critic, self._count_new_adapter(critic), self.deepspeed.critic_config
            )
        for settings in self.rl.auxiliary_models.values():
            if not settings.base_url:
                model = find_shapes(config.model_path(settings.model), dtype).spec
                self.by_name["auxiliary"] = (
                    self.by_name.get("auxiliary", 0) + model.num_parameters * self.number_bytes
                )
                self.auxiliary_token_bytes += model.cache_bytes(self.number_bytes)[0]

    def _add_reference(self, config: Config, model_source: ModelSource, adapter: int) -> None:
        algorithm = self.rl.algorithm
        dtype = self.deepspeed.dtype
        lora = self.rl.lora
        if model_source.reference is not None:
            shapes = find_shapes(model_source.reference, dtype, bool(model_source.images))
            self._add_model("reference", shapes)
        elif algorithm.needs_reference and _trains_own_adapter(config, self.policy):
            if self.trains or algorithm.is_paired:
                self._add_weights("reference", self.policy.spec.num_trainable)
        elif self.trains and algorithm.needs_reference:
            if _copies_reference(config):
                self._add_model("reference", self.policy, adapter)
            elif lora and lora.adapter:
                # The reference is a frozen copy of the adapter that the run starts from.
                self._add_weights("reference", adapter)
        elif algorithm.is_paired and (_copies_reference(config) or (lora and lora.adapter)):
            # The evaluation of a checkpoint loads the model as it started, too.
            self._add_model("reference", self.policy, adapter)

    def _count_new_adapter(self, shapes: ModelShapes) -> int:
        return shapes.spec.lora_parameters_per_rank * self.rl.lora.r if self.rl.lora else 0

    def _add_weights(self, name: str, count: int) -> None:
        size = count * self.number_bytes
        self.by_name[name], offloaded = self.sharding.split_bytes(size, 3, "param")
        self.offloaded += offloaded

    def _add_model(
        self, name: str, shapes: ModelShapes, adapter: int = 0, config: dict[str, Any] | None = None
    ) -> None:
        """A model with a DeepSpeed config is trained. `adapter` counts its adapter's weights."""
        self.shapes_by_name[name] = shapes
        self._add_weights(name, shapes.spec.num_parameters + adapter)
        if shapes is self.policy:
            # Only the policy and its copies are quantized.
            self.by_name[name] -= self._quantization_savings
        elif get_format(shapes.skeleton.config) == FOUR_BITS:
            # Another model stays in 4 bits if it is stored so.
            self.by_name[name] -= count_saved_bytes(shapes.skeleton, self.number_bytes)
        if not config:
            return
        optimizer = OptimizerMemory(
            shapes, adapter or shapes.spec.num_trainable, self.sharding, config
        )
        self.optimizers.append(optimizer)
        if self.trains:
            self.by_name["optimizer"] += optimizer.states
            self.offloaded += optimizer.offloaded

    def _count_kept_weights(self) -> tuple[int, int]:
        """Returns what `BorrowedModel` copies to the host, and what it keeps there as it is."""
        lora = self.rl.lora
        dtype = self.deepspeed.dtype
        is_sharded = self.trains and self.deepspeed.stage == 3 and self.cluster.ranks > 1
        keeps_all = is_sharded or bool(lora and lora.adapter)
        copied = originals = 0
        for weight in self.policy.skeleton.parameters():
            is_rounded = (
                weight.is_floating_point() and torch.promote_types(weight.dtype, dtype) != dtype
            )
            # A weight on the host is copied only if an adapter may overwrite it.
            needs_copy = weight.device.type != "cpu" or (keeps_all and lora)
            if (keeps_all or is_rounded) and needs_copy:
                copied += weight.nbytes
            elif is_sharded or is_rounded:
                originals += weight.nbytes
        return copied, originals

    def _find_free_bytes(self, model_source: ModelSource) -> float:
        if self.cluster.gpu_gib:
            return self.cluster.gpu_gib * GIB
        free = free_bytes(model_source.device) // (1 if self.on_gpu else ranks_on_this_machine())
        if model_source.is_object and self.policy.skeleton.device == model_source.device:
            # Its weights are there already.
            free += sum(
                parameter.nbytes
                for parameter in find_language_model(model_source.source).parameters()
            )
        return free


def _trains_own_adapter(config: Config, policy: ModelShapes) -> bool:
    """True if the model came with an adapter, and nothing else of it is trained."""
    if config.rl.lora or not has_adapter(policy.skeleton):
        return False

    from deepspeed_rl.model.io.lora import trains_base_weights

    return not trains_base_weights(policy.skeleton)


def _copies_reference(config: Config) -> bool:
    """False if the reference is the policy itself, with its adapter switched."""
    if not config.rl.lora:
        return True

    from deepspeed_rl.model.io.lora_options import may_train_biases

    return may_train_biases(config)
