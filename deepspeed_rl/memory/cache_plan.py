"""Sizes the KV cache, and refuses one that holds less than a sequence."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from deepspeed_rl.config.rollout import RolloutConfig
from deepspeed_rl.config.settings import AUXILIARY_NEW_TOKENS
from deepspeed_rl.errors import InputError
from deepspeed_rl.memory.arena import CPU_LIMIT, CPU_SHARE, GPU_SHARE
from deepspeed_rl.memory.decoding import STATE_SLOTS_PER_ROW, CacheSize, DecodeMemory
from deepspeed_rl.memory.demand import Demand
from deepspeed_rl.memory.holdings import Holdings
from deepspeed_rl.memory.usage import TO_HOLD_LESS, OutOfMemory, format_bytes
from deepspeed_rl.model.layers.fused_linear import MAX_COPIED_FRACTION
from deepspeed_rl.model.spec import ModelSpec

DECODE_SHARE = 0.8  # of the memory, for advice that leaves room for a cache
AUXILIARY_CACHE = 32768  # tokens of an auxiliary model, at least


class CachePlan:
    """Sizes the KV cache for `demands`: a step's groups, an evaluation's, or both."""

    def __init__(self, holdings: Holdings, demands: Sequence[Demand]) -> None:
        self._holdings = holdings
        self._rl = holdings.rl
        self._given = holdings.rl.rollout
        self._mask_width = holdings.rl.sampling_mask_width if holdings.trains else None
        self.demands = [self._share_of_this_rank(demand) for demand in demands]
        self._longest = max(demands, key=lambda demand: demand.sequence_tokens)
        self.decoding = self.plan_decoding(holdings.tensor_parallel)
        self.auxiliary_tokens = max(
            AUXILIARY_CACHE, self._longest.sequence_tokens + AUXILIARY_NEW_TOKENS
        )

    def plan_decoding(self, tensor_parallel: int, model: ModelSpec | None = None) -> DecodeMemory:
        holdings = self._holdings
        return DecodeMemory(
            shapes=holdings.policy,
            model=model or holdings.policy.spec,
            number_bytes=holdings.number_bytes,
            is_gathered=holdings.sharding.gathers_weights,
            tensor_parallel=tensor_parallel,
            longest=self._longest.sequence_tokens,
        )

    @property
    def size(self) -> CacheSize:
        return self._size_cache(self.decoding)

    @property
    def graph_bytes(self) -> int:
        """The graphs keep their pool while the rank trains."""
        if not self._holdings.on_gpu:
            return 0
        rows = self._given.max_batch_size
        if all(demand.has_known_groups for demand in self.demands):
            rows = min(rows, max((demand.sequences for demand in self.demands), default=0))
        size = self.decoding.graph_bytes(rows, self._given)
        if self._rl.sampling.repetition_penalty != 1:
            size += self.decoding.penalty_bytes(rows)
        if self._mask_width:
            size += self.decoding.sampling_mask_bytes(rows, self._mask_width)
        return size

    @property
    def peak(self) -> int:
        """All that a GPU holds at the worst moment of a rollout."""
        cache = self.size
        demands = self.demands
        if not self._rl.fast_paths.arena:  # the whole cache is allocated at once
            demands = [demand._replace(has_known_groups=False) for demand in demands]
        used = max((self.decoding.cache_bytes(cache, demand) for demand in demands), default=0)
        return self._held_before_cache + used + self._taken_after_cache

    def configure_rollout(self, model: ModelSpec) -> RolloutConfig:
        """Returns the engine's settings, with a bound on the cache if its default is too large."""
        tensor_parallel = self._holdings.tensor_parallel
        config = replace(
            self._given, tensor_parallel=tensor_parallel, sampling_mask_width=self._mask_width
        )
        if not self._rl.memory_limit_gb and self._cache_bytes == self._usual_cache_bytes:
            return config
        cache = self._size_cache(self.plan_decoding(tensor_parallel, model))
        return replace(config, kv_cache_tokens=cache.tokens, max_batch_size=cache.rows)

    def bytes_to_decode_one(self, tensor_parallel: int) -> int:
        """Returns what one sequence needs, with training's state beside it."""
        decoding = self.plan_decoding(tensor_parallel)
        cache = self._longest.sequence_tokens * decoding.token_bytes + decoding.state_bytes
        return self._holdings.total + self.graph_bytes + decoding.gathered + cache

    def check(self) -> None:
        holdings = self._holdings
        longest = self._longest
        needed = self.bytes_to_decode_one(holdings.tensor_parallel)
        if needed > holdings.available:
            what = (
                "The weights and the KV cache to decode one sequence, "
                f"{longest.sequence_tokens:,} tokens,"
            )
            holdings.require(
                f"{what} beside training's state" if holdings.trains else what,
                needed,
                self._advise(),
            )

        given = self._given
        is_bounded = (
            given.kv_cache_tokens or self._rl.memory_limit_gb or given.engine == "hybrid_engine"
        )
        tokens = self.size.tokens
        # A sequence's last token has no KV.
        if not is_bounded or tokens >= longest.sequence_tokens - 1:
            return
        problem = (
            f"The KV cache holds {tokens:,} tokens, less than one sequence: "
            f"{longest.prompt_tokens:,} of a prompt and "
            f"{longest.new_tokens:,} new ones."
        )
        if given.kv_cache_tokens:
            raise InputError(
                f"{problem} Raise rl.rollout.kv_cache_tokens, or lower {longest.setting}."
            )
        remedy = f"set rl.rollout.kv_cache_tokens to {longest.sequence_tokens} or more"
        if self._cache_bytes < self._usual_cache_bytes:
            cause = "That is all that prefill and any auxiliary models leave"
            remedy = "lower rl.rollout.prefill_tokens"
        elif not holdings.on_gpu and self._cache_bytes == CPU_LIMIT:
            cause = f"On a CPU it takes at most {format_bytes(CPU_LIMIT)} by default"
        elif holdings.is_limited:
            cause = "That is its share of what rl.memory_limit_gb leaves"
        else:
            cause = "That is its share of the free memory"
        raise OutOfMemory(f"{problem} {cause}. Lower {longest.setting}, or {remedy}.")

    def list_sizes(self) -> list[tuple[str, int, str]]:
        """Returns the plan's lines: a name, bytes and a note."""
        decoding = self.decoding
        cache = self._size_cache(decoding)
        tensor_parallel = self._holdings.tensor_parallel
        weights = "whole weights" if tensor_parallel == 1 else f"1/{tensor_parallel} weights"
        states = int(STATE_SLOTS_PER_ROW * cache.rows * decoding.state_bytes)
        masks = 0
        if self._mask_width:
            step = self.demands[0]
            tokens = step.sequences * step.new_tokens * (1 + self._rl.max_staleness)
            masks = decoding.stored_mask_bytes(tokens, self._mask_width)
        return [
            ("sampling masks", masks, "in the host's memory, at most, for each turn"),
            (weights, decoding.gathered, "while decoding"),
            (
                "KV cache",
                cache.tokens * decoding.token_bytes,
                f"while decoding, at most: {cache.tokens:,} tokens",
            ),
            ("states", states, f"while decoding, at most: {cache.rows:,} rows"),
        ]

    def _share_of_this_rank(self, demand: Demand) -> Demand:
        """Returns the groups that this rank decodes."""
        ranks = self._holdings.cluster.ranks
        rollout_ranks = min(ranks, self._rl.max_concurrent_rollouts or ranks)
        groups = math.ceil(demand.groups / rollout_ranks) * self._holdings.tensor_parallel
        return demand._replace(groups=min(demand.groups, groups))

    @property
    def _held_before_cache(self) -> int:
        """All that is held when the cache sizes itself."""
        holdings = self._holdings
        weights = (
            self.decoding.gathered or holdings.policy.spec.num_parameters * holdings.number_bytes
        )
        fused_copies = 0 if holdings.is_quantized else int(MAX_COPIED_FRACTION * weights)
        return holdings.total + self.graph_bytes + self.decoding.gathered + fused_copies

    @property
    def _taken_after_cache(self) -> int:
        """What prefill and auxiliary models take once the cache has its size."""
        tokens = self._given.prefill_tokens
        if all(demand.has_known_lengths and demand.has_known_groups for demand in self.demands):
            tokens = min(tokens, max((demand.tokens for demand in self.demands), default=0))
        has_delta_kernels = self._holdings.on_gpu and self._rl.fast_paths.gated_delta_chunks
        return (
            self.decoding.prefill_bytes(tokens, has_delta_kernels)
            + self.auxiliary_tokens * self._holdings.auxiliary_token_bytes
        )

    @property
    def _usual_cache_bytes(self) -> float:
        """What a cache takes when it sizes itself."""
        free = self._holdings.available - self._held_before_cache
        if self._holdings.on_gpu:
            return GPU_SHARE * free
        return min(CPU_LIMIT, CPU_SHARE * free)

    @property
    def _cache_bytes(self) -> float:
        if not self._holdings.on_gpu:
            return self._usual_cache_bytes
        possible = self._holdings.available - self._held_before_cache - self._taken_after_cache
        return min(self._usual_cache_bytes, possible)

    def _size_cache(self, decoding: DecodeMemory) -> CacheSize:
        cache = decoding.fit_cache(self._cache_bytes, self._given.max_batch_size)
        return cache._replace(tokens=self._given.kv_cache_tokens or cache.tokens)

    def _advise(self) -> str:
        holdings = self._holdings
        ranks = holdings.cluster.ranks
        sizes = [
            size
            for size in range(2, ranks + 1)
            if ranks % size == 0 and holdings.sharding.gathers_weights
        ]
        for share, size in itertools.product((DECODE_SHARE, 1), sizes):
            if self.bytes_to_decode_one(size) <= share * holdings.available:
                return f"Set rl.rollout.tensor_parallel to {size}"
        return f"Lower {self._longest.setting}, {TO_HOLD_LESS}"
