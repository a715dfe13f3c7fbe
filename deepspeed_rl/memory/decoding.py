"""What decoding holds: gathered weights, the cache, and the buffers of prefill and decode."""

import math
from typing import NamedTuple

from deepspeed_rl.config.rollout import RolloutConfig
from deepspeed_rl.distributed import zero
from deepspeed_rl.memory.demand import Demand
from deepspeed_rl.memory.shapes import FP32, ModelShapes
from deepspeed_rl.model.spec import ModelSpec

STATE_SHARE = 0.5  # of the cache's memory, at most
STATE_SLOTS_PER_ROW = 1.5  # its own state, and its share of prompts' and of finished turns'
SMALLEST_SLOT = 64  # bytes; some models cache nothing for a token
CACHE_GROWTH = 1.125  # mapping memory is slow, so the cache takes this much more than it has
GPU_PAGE = 2 << 20  # each layer's cache is mapped in whole pages
GRAPH_ROWS = 64  # a graph's rows are a multiple of this, at most
PENALTY_BYTES = 8  # for each logit: two masks, its factor, and the product in 16 bits
MASK_HEADER_WORDS = 12  # of a token's sampling mask, before its ids
MASK_STEPS = 10  # a burst's masks, and two steps' in the graphs' pool


class CacheSize(NamedTuple):
    tokens: int
    rows: int


class DecodeMemory:
    """In bytes, on one of `tensor_parallel` ranks that decode together."""

    def __init__(
        self,
        shapes: ModelShapes,
        model: ModelSpec,
        number_bytes: int,
        is_gathered: bool,
        tensor_parallel: int,
        longest: int,
    ) -> None:
        """`model` may know more than `shapes` once it is loaded. `longest` counts tokens."""
        self._shapes = shapes
        self._size = number_bytes
        weights = shapes.spec.num_parameters if is_gathered else 0
        if tensor_parallel > 1:
            from deepspeed_rl.model.tensor_parallel import TensorParallelPlan

            tp_plan = TensorParallelPlan(shapes.skeleton, model, 0, tensor_parallel)
            for parameter, tp_slice in tp_plan.slices.items():
                shape = zero.get_full_shape(parameter)
                weights -= shape.numel() - tp_slice.shape(shape).numel()
            model = tp_plan.shard_spec(model)
        self.gathered = weights * number_bytes
        self.token_bytes, self.state_bytes = model.cache_bytes(
            number_bytes, model.choose_ring_size(longest) > 0
        )

    def fit_cache(self, size: float, most_rows: int) -> CacheSize:
        """Returns the largest cache of at most `size` bytes."""
        rows = most_rows
        if self.state_bytes:
            fitting_rows = STATE_SHARE * size / (STATE_SLOTS_PER_ROW * self.state_bytes)
            rows = max(1, min(rows, int(fitting_rows)))
        tokens = int(size - rows * STATE_SLOTS_PER_ROW * self.state_bytes) // max(
            self.token_bytes, SMALLEST_SLOT
        )
        return CacheSize(max(1, tokens), rows)

    def cache_bytes(self, cache: CacheSize, demand: Demand) -> int:
        """Returns the part of the cache that is mapped while this rank decodes `demand`."""
        tokens = float(cache.tokens)
        states = STATE_SLOTS_PER_ROW * cache.rows
        if demand.has_known_lengths and demand.has_known_groups:
            tokens = min(tokens, CACHE_GROWTH * demand.tokens)
            states = min(states, CACHE_GROWTH * (demand.sequences + 2 * demand.groups))
        pages = 2 * len(self._shapes.spec.layers) * GPU_PAGE
        return int(tokens * self.token_bytes + states * self.state_bytes) + pages

    def prefill_bytes(self, tokens: int, has_delta_kernels: bool) -> int:
        """One layer's activations are held at a time."""
        widest = max(layer.eager for layer in self._shapes.activations)
        mixer = self._shapes.mixer_bytes(tokens, self._size, has_delta_kernels, is_prefill=True)
        return tokens * widest * self._size + mixer

    def graph_bytes(self, rows: int, config: RolloutConfig) -> int:
        """Returns the graphs' pool. A batch cannot reuse a smaller one's logits, so two count."""
        rows = GRAPH_ROWS * math.ceil(rows / GRAPH_ROWS)
        model = self._shapes.spec
        logits = 2 * rows * model.vocab_size * (FP32 if config.fp32_head else self._size)
        widest = max(layer.eager for layer in self._shapes.activations)
        return logits + rows * widest * self._size

    def sampling_mask_bytes(self, rows: int, width: int) -> int:
        """Returns the buffers in which the graphs record sampling masks."""
        all_rows = GRAPH_ROWS + sum(range(GRAPH_ROWS, rows + GRAPH_ROWS, GRAPH_ROWS))
        return all_rows * MASK_STEPS * (MASK_HEADER_WORDS + width) * FP32

    def stored_mask_bytes(self, tokens: int, width: int) -> int:
        """Returns the host's memory for masks: as they were recorded, and decoded for training."""
        return 2 * tokens * (MASK_HEADER_WORDS + width) * FP32

    def penalty_bytes(self, rows: int) -> int:
        """Returns what a repetition penalty adds. Each graph keeps a mask of the seen tokens."""
        sizes = range(GRAPH_ROWS, rows + GRAPH_ROWS, GRAPH_ROWS)
        # The graphs below GRAPH_ROWS have about that many rows together.
        masks = GRAPH_ROWS + sum(sizes)
        return (masks + 2 * max(sizes, default=0) * PENALTY_BYTES) * self._shapes.spec.vocab_size
