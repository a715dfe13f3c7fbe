"""What DeepSpeed holds for a model on one rank, by ZeRO stage, as its source allocates it."""

from typing import Any

from deepspeed_rl.config.deepspeed_part import DeepSpeedSettings
from deepspeed_rl.config.optimizer import ADAFACTOR, offloads, sums_gradients_in_place
from deepspeed_rl.kernels.accumulate import BATCH_ELEMENTS
from deepspeed_rl.memory.shapes import FP32, ModelShapes

FP64 = 8
GATHERED_LAYERS = 3  # under ZeRO-3: the one that runs, its gradient, and the next
# DeepSpeed's defaults, in weights
BUCKET = 500_000_000
SUB_GROUP = 1_000_000_000
REUSE_DISTANCE = 1_000_000_000


class Sharding:
    """Where ZeRO puts weights, gradients and the optimizer's states."""

    def __init__(self, deepspeed: DeepSpeedSettings, ranks: int, on_gpu: bool) -> None:
        self.stage = deepspeed.stage
        self.ranks = ranks
        self.on_gpu = on_gpu
        self.weight_bytes = deepspeed.dtype.itemsize
        self.options: dict[str, Any] = deepspeed.config["zero_optimization"]
        self.offloads_optimizer = (
            on_gpu and self.stage > 0 and offloads(deepspeed.config, "optimizer")
        )
        self.gathers_weights = self.stage == 3 and (
            ranks > 1 or (on_gpu and offloads(deepspeed.config, "param"))
        )
        self.sums_in_place = sums_gradients_in_place(deepspeed.config, ranks)
        self._config = deepspeed.config

    def split_bytes(self, size: int, from_stage: int, what: str) -> tuple[int, int]:
        """Returns a rank's bytes on its device and on its host, for "param" or "optimizer"."""
        if self.stage < from_stage:
            return size, 0
        size //= self.ranks
        if not offloads(self._config, what):
            return size, 0
        block = self.options.get(f"offload_{what}") or {}
        if block.get("device") == "nvme":
            return 0, 0
        moved = int(size * block.get("ratio", 1)) if self.on_gpu else 0
        return size - moved, moved


def count_gathered_bytes(shapes: ModelShapes, sharding: Sharding) -> int:
    """ZeRO-3 also keeps the last layers from the forward pass until the backward pass."""
    if not sharding.gathers_weights:
        return 0
    weights = shapes.spec.num_parameters
    gathered = GATHERED_LAYERS * weights // len(shapes.spec.layers)
    if sharding.on_gpu:
        reuse_distance = int(sharding.options.get("stage3_max_reuse_distance", REUSE_DISTANCE))
        gathered += min(weights, reuse_distance // 2) + shapes.largest_parameter
    return gathered * sharding.weight_bytes


class OptimizerMemory:
    """Bytes on the device for a trained model. `trained` counts its weights with a gradient."""

    def __init__(
        self, shapes: ModelShapes, trained: int, sharding: Sharding, config: dict[str, Any]
    ) -> None:
        self.trained = trained
        self.shapes = shapes
        self._sharding = sharding
        self._stage = sharding.stage
        self._size = sharding.weight_bytes
        self._is_fused = bool(config["optimizer"]["params"].get("fused"))
        self._bucket_weights = int(sharding.options.get("reduce_bucket_size", BUCKET))
        self.trains_all = trained > shapes.spec.num_parameters // 2  # not an adapter
        self._largest = (
            shapes.largest_parameter if self.trains_all else min(trained, shapes.largest_parameter)
        )

        kind = config["optimizer"]["type"]
        has_two_moments = any(
            name in kind.lower() for name in ("adam", "lamb", "adadelta", "rprop")
        )
        params = config["optimizer"]["params"]
        moments = 2 if has_two_moments else int(kind not in ("SGD", ADAFACTOR))
        moments += bool(params.get("momentum")) + bool(params.get("centered"))
        master_copies = int(self._stage > 0 or self._size < FP32)
        self.states, self.offloaded = sharding.split_bytes(
            trained * FP32 * (moments + master_copies), 1, "optimizer"
        )

        if sharding.offloads_optimizer and self._stage < 3:
            # Gradients go to the host through a buffer.
            self.states += self._largest * self._size

        sums_in_fp32 = config.get("data_types", {}).get("grad_accum_dtype") == "fp32"
        self._has_fp32_sums = sums_in_fp32 and self._size < FP32
        self._sum_bytes = FP32 if sums_in_fp32 else self._size
        self.gradients, offloaded = sharding.split_bytes(trained * self._sum_bytes, 2, "optimizer")
        self.offloaded += offloaded
        if self._stage == 2 and self._has_fp32_sums:
            # The sums stay on the device until the last micro-batch.
            self.gradients += offloaded

    @property
    def bucket(self) -> int:
        """The buffer in which gradients wait to be reduced. A CPU maps only the written part."""
        if not self._sharding.on_gpu or self._stage == 0 or self._is_bf16_optimizer:
            return 0
        if self._sharding.sums_in_place:
            # Once the sums exist, only small gradients wait.
            # Those in 16 bits also get a copy in their sums' dtype.
            converted = FP32 if self._has_fp32_sums else 0
            return min(self.trained, BATCH_ELEMENTS) * (self._size + converted)
        buffers = 2 if self._stage < 3 and self._sharding.options.get("overlap_comm") else 1
        return buffers * self._bucket_weights * self._size

    @property
    def resident(self) -> int:
        """The part of `gradients` and `bucket` that stays while the rank decodes."""
        if self._stage == 3:
            return self.gradients + self.bucket
        return self.gradients if self._is_bf16_optimizer else 0

    @property
    def gathered_layers(self) -> int:
        return count_gathered_bytes(self.shapes, self._sharding)

    def sum_bytes(self, micro_batches: int) -> int:
        """Returns the gradients that are held when an update's last backward pass begins."""
        if micro_batches == 1 and not self.resident:
            return 0
        if self._is_bf16_optimizer:
            return self.gradients + self.trained * self._size
        return self.gradients

    @property
    def share_left_at_reduction(self) -> float:
        """The share of the layers still ahead of the backward pass when the bucket first fills."""
        if not self.bucket or not self.trained:
            return 1.0
        before = self.shapes.head_weights + self.shapes.largest_layer if self.trains_all else 0
        return min(1.0, max(0.0, 1 - (self._bucket_weights - before) / self.trained))

    def reduction_bytes(self, micro_batches: int) -> int:
        """Returns the gradients and their copies while a bucket is reduced."""
        weights = max(min(self._bucket_weights, self.trained), self._largest)
        if self._sharding.sums_in_place:
            return self.gradients + weights * self._size
        if self._stage == 3:
            return self.gradients + weights * self._sum_bytes
        if self._stage == 0 or self._is_bf16_optimizer:
            flattened = weights * self._sum_bytes if self._sharding.ranks > 1 else 0
            return self.sum_bytes(2) + flattened
        if self._has_fp32_sums:
            return self.gradients + weights * self._size + self._largest * FP32
        # A micro-batch's gradients get a buffer of their own, which is added to the first one's.
        return min(micro_batches, 2) * self.gradients + weights * self._size

    @property
    def step_bytes(self) -> int:
        """The gradients and their copies during the optimizer's step."""
        gradients = self.sum_bytes(2)
        shard = self.trained // self._sharding.ranks if self._stage else self.trained
        is_flat = self._sharding.sums_in_place or (self._stage == 2 and self._has_fp32_sums)
        has_flat_norm = is_flat and not self._sharding.offloads_optimizer
        norm = 0 if has_flat_norm else min(shard, self._largest) * FP64
        if self._sharding.offloads_optimizer:
            return gradients + norm
        if self._stage == 3:
            shard = min(
                shard, int(self._sharding.options.get("sub_group_size", SUB_GROUP)) + self._largest
            )
        copies = 0 if self._is_fused else shard * FP32
        if self._stage == 3 or (self._stage > 0 and not self._has_fp32_sums and not is_flat):
            copies += shard * self._sum_bytes  # flattened
        if self._sum_bytes < FP32:
            copies += shard * FP32
        return gradients + max(norm, copies)

    @property
    def _is_bf16_optimizer(self) -> bool:
        """DeepSpeed's BF16_Optimizer keeps whole gradients in fp32 beside torch's own."""
        return self._stage == 1 and self._has_fp32_sums and not self._sharding.offloads_optimizer
