"""Decides which sequences run, and allocates their slots. It is plain Python, without tensors."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import TYPE_CHECKING

from deepspeed_rl.rollout.base import Completion
from deepspeed_rl.rollout.hybrid.radix_cache import RadixCache, list_prefix_keys
from deepspeed_rl.rollout.hybrid.sequence import PrefillChunk, SchedulerOutput, Sequence

if TYPE_CHECKING:
    from deepspeed_rl.rollout.hybrid.routed_experts import RoutedExpertsRecorder
    from deepspeed_rl.rollout.hybrid.state_slots import StateSlotPool

# While the cache has plenty of room, sequences get slots for so many bursts at once.
LOOKAHEAD_BURSTS = 8


class Scheduler:
    """Schedules requests first come, first served.

    When the KV slots run out, the newest sequences are preempted, so the oldest always finishes.
    """

    def __init__(
        self, max_batch_size: int, experts_recorder: "RoutedExpertsRecorder | None" = None
    ) -> None:
        self.max_batch_size = max_batch_size
        self._experts_recorder = experts_recorder
        self.radix_cache = RadixCache(0)
        # Only a model that keeps a state for each sequence has this pool.
        self.state_pool: StateSlotPool | None = None
        self.waiting: OrderedDict[Completion, None] = OrderedDict()
        # The oldest sequence comes first.
        self.running: dict[Completion, Sequence] = {}
        self.num_preemptions = 0
        # Every running sequence has slots for so many steps beyond those that were scheduled.
        self._num_spare_steps = 0

    def reset(
        self, num_kv_slots: int, num_state_slots: int = 0, waiting: Iterable[Completion] = ()
    ) -> None:
        """Forgets all sequences, cached KV and states, and starts again with `waiting`."""
        self.radix_cache.dismantle()
        self.radix_cache = RadixCache(num_kv_slots)
        self.waiting = OrderedDict.fromkeys(waiting)
        self.running = {}
        self.state_pool = None
        if num_state_slots:
            from deepspeed_rl.rollout.hybrid.state_slots import StateSlotPool

            self.state_pool = StateSlotPool(num_state_slots)

    def check_fits(self, completion: Completion) -> None:
        """Raises `ValueError` if the request could not finish even with the whole cache."""
        if self._experts_recorder:
            self._experts_recorder.check_request(completion)
        needed = completion.max_kv_tokens
        capacity = self.radix_cache.capacity
        if needed > capacity:
            raise ValueError(
                f"the request needs {needed} tokens of KV cache, and the cache holds {capacity}. "
                "Raise kv_cache_tokens or lower max_new_tokens"
            )

    def add(self, completion: Completion) -> None:
        self.check_fits(completion)
        self.waiting[completion] = None

    def remove(self, completion: Completion) -> None:
        """Removes a request. Its KV stays in the prefix cache until the slots are needed."""
        self.waiting.pop(completion, None)
        sequence = self.running.pop(completion, None)
        if sequence is None:
            return

        cache = self.radix_cache
        keys = _make_cache_keys(_get_tokens_with_kv(completion), completion)
        if self._experts_recorder:
            keys = self._choose_keys_to_cache(sequence, keys, self._experts_recorder)
        node, cached_slots = cache.lock_prefix(keys)
        num_cached = len(cached_slots)
        # Another sequence may have cached some of the same tokens in the meantime.
        duplicate_slots = sequence.slots[sequence.prefix_length : num_cached]
        unused_slots = sequence.slots[len(keys) :]
        cache.free(duplicate_slots + unused_slots)
        node = cache.insert(node, keys[num_cached:], sequence.slots[num_cached : len(keys)])

        if self.state_pool:
            # The device decodes past a stop string or an interruption. A state cannot be truncated
            # like a KV cache, so it is cached only if the device stopped at the last token.
            device_stopped = completion.finish_reason in ("eos", "length")
            if device_stopped or sequence.device_length == completion.num_tokens:
                self.state_pool.cache_state(sequence.state_slot, node)
            else:
                self.state_pool.free(sequence.state_slot)
        cache.unlock(node)
        cache.unlock(sequence.prefix_node)

    def _choose_keys_to_cache(
        self, sequence: Sequence, keys: list[int], recorder: "RoutedExpertsRecorder"
    ) -> list[int]:
        """Keeps decoded tokens apart from equal ones that are cached with other experts."""
        from deepspeed_rl.rollout.hybrid.routed_prefixes import make_routed_keys

        start = sequence.prefix_length
        prefix_keys = list_prefix_keys(sequence.prefix_node)
        decoded_keys = keys[start:]
        experts = recorder.get_experts(sequence.slots[start : len(keys)])
        node, cached_slots = self.radix_cache.lock_prefix(prefix_keys + decoded_keys)
        self.radix_cache.unlock(node)
        duplicates = cached_slots[start:]
        if not recorder.has_experts(duplicates, experts[: len(duplicates)]).all():
            decoded_keys = make_routed_keys(decoded_keys, experts)
        return prefix_keys + decoded_keys

    def schedule(self, num_steps: int) -> SchedulerOutput:
        """Plans a burst of `num_steps` decode steps, and starts the waiting requests that fit.

        The result leaves out the sequences that the steps in flight will finish.
        """
        self._schedule_running(num_steps)
        prefills = self._schedule_waiting(num_steps)
        sequences = [
            sequence
            for sequence in self.running.values()
            if sequence.device_length < sequence.max_length
        ]
        num_kv_slots = self.radix_cache.high_water_mark
        num_state_slots = self.state_pool.high_water_mark if self.state_pool else 0
        return SchedulerOutput(prefills, sequences, num_kv_slots, num_state_slots)

    def _schedule_running(self, num_steps: int) -> None:
        """Gives each running sequence slots for `num_steps` more tokens, or preempts it."""
        if self._num_spare_steps < num_steps:
            self._num_spare_steps = self._choose_lookahead(num_steps)
            self._allocate_slots(self._num_spare_steps)
        self._num_spare_steps -= num_steps

    def _choose_lookahead(self, num_steps: int) -> int:
        """Slots are taken early only if half of the cache stays free, so that none is missed."""
        lookahead = LOOKAHEAD_BURSTS * num_steps
        cache = self.radix_cache
        if cache.num_free_slots - lookahead * len(self.running) >= cache.capacity / 2:
            return lookahead
        return num_steps

    def _allocate_slots(self, num_steps: int) -> None:
        cache = self.radix_cache
        for completion, sequence in list(self.running.items()):
            # The last token needs no slot.
            num_slots = min(sequence.device_length + num_steps, sequence.max_length) - 1
            needed = num_slots - len(sequence.slots)
            while needed > cache.num_available_slots and completion in self.running:
                self._preempt_newest()
            if needed > 0 and completion in self.running:
                sequence.slots += cache.allocate(needed)

    def _preempt_newest(self) -> None:
        newest = next(reversed(self.running))
        self.remove(newest)
        self.waiting[newest] = None
        self.waiting.move_to_end(newest, last=False)
        self.num_preemptions += 1

    def _schedule_waiting(self, num_steps: int) -> list[PrefillChunk]:
        """Starts waiting requests in order until one does not fit, and returns their prefills."""
        prefills = []
        while self.waiting:
            chunks = self._try_to_start(next(iter(self.waiting)), num_steps)
            if chunks is None:
                break
            prefills += chunks
        if self.state_pool:
            self.state_pool.unpin_all()
        if self.waiting and not self.running:
            # The cache has shrunk since the request was added, so it would wait for ever.
            self.check_fits(next(iter(self.waiting)))
        return [chunk for chunk in prefills if chunk.token_ids or chunk.state_slot]

    def _try_to_start(self, completion: Completion, num_steps: int) -> list[PrefillChunk] | None:
        """Makes a waiting request a running sequence and returns its prefills, if there is room."""
        request_limit = completion.sampling.continuous_batch_size or self.max_batch_size
        if len(self.running) >= min(self.max_batch_size, request_limit):
            return None
        if self.state_pool and not self.state_pool.can_start_sequence:
            return None

        cache = self.radix_cache
        token_ids = _get_tokens_with_kv(completion)
        keys = _make_cache_keys(token_ids, completion)
        recorder = self._experts_recorder
        if recorder and completion.routed_experts:
            from deepspeed_rl.rollout.hybrid.routed_prefixes import choose_keys

            keys = choose_keys(cache.root, keys, recorder.get_fixed_experts(completion), recorder)
        cached_node, slots = cache.lock_prefix(keys)
        num_cached = len(slots)
        needed = _count_slots(completion, num_steps) - num_cached
        # Without room for the burst after this one, the sequence would be preempted at once.
        headroom = num_steps * (len(self.running) + 1) if self.running else 0
        if needed + headroom > cache.num_available_slots:
            cache.unlock(cached_node)
            return None
        slots += cache.allocate(needed)
        # The prompt enters the tree before it is computed, so that its other samples share it.
        node = cache.insert(cached_node, keys[num_cached:], slots[num_cached : len(keys)])

        if self.state_pool:
            chunks = self.state_pool.start_sequence(token_ids, slots, node, cached_node, num_cached)
        else:
            chunks = [PrefillChunk(token_ids[num_cached:], slots[: len(token_ids)])]
        if completion.images:
            chunks = [chunk._replace(images=completion.images) for chunk in chunks]
        if recorder:
            fixed_experts = recorder.get_fixed_experts(completion)
            chunks = [recorder.plan_prefill(chunk, fixed_experts, num_cached) for chunk in chunks]

        self._num_spare_steps = 0
        del self.waiting[completion]
        self.running[completion] = Sequence(
            completion,
            prefix_node=node,
            prefix_length=len(token_ids),
            slots=slots,
            device_length=completion.num_tokens,
            max_length=completion.max_kv_tokens + 1,
            state_slot=chunks[-1].state_slot,
        )
        return chunks


def _get_tokens_with_kv(completion: Completion) -> list[int]:
    """Returns the ids of all tokens but the last, which is the input of the next decode step."""
    return (completion.prompt_ids + completion.generated_ids)[:-1]


def _make_cache_keys(token_ids: list[int], completion: Completion) -> list[int]:
    """Returns the radix cache's key for each token.

    All images have the same placeholder tokens, so the keys also hold a hash of each image.
    """
    if not completion.images:
        return token_ids

    from deepspeed_rl.model.image_embeddings import mix_in_image_hashes

    return mix_in_image_hashes(token_ids, completion.images)


def _count_slots(completion: Completion, num_steps: int) -> int:
    """Returns how many KV slots the request has in use after `num_steps` more decode steps."""
    return completion.num_tokens - 1 + min(num_steps, completion.num_remaining_tokens)
