"""The hybrid engine on weights that are sharded over a group of ranks.

Each rank has requests of its own, and a worker with its shard. Before every burst the ranks
all-gather which requests they have added and aborted, and apply those changes in one order. So all
workers run the same schedule, and their collectives match.
"""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import torch.distributed as dist

from deepspeed_rl.config.rollout import RolloutConfig, SamplingConfig
from deepspeed_rl.distributed import zero
from deepspeed_rl.errors import InputError
from deepspeed_rl.model.inference_model import find_language_model
from deepspeed_rl.rollout.base import (
    Completion,
    RolloutBatch,
    RolloutRequest,
    TrainingModel,
    convert_config,
)
from deepspeed_rl.rollout.hybrid.tensor_parallel_worker import TensorParallelWorker, get_tp_group
from deepspeed_rl.rollout.streaming import StreamingEngine

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class LogprobsRequest(NamedTuple):
    token_ids: list[int]
    temperature: float


class SchedulerDelta(NamedTuple):
    """What has changed on one rank since the last burst. Each rank counts its own request ids."""

    aborted: list[int]
    added: dict[int, Completion]
    logprobs_request: LogprobsRequest | None
    # True if the rank steps only because the others need its shard.
    is_idle: bool


class TensorParallelRollout(StreamingEngine):
    """Takes one rank's requests.

    While it is awake, every rank of the group must keep calling `step` or `drain`.
    """

    name = TensorParallelWorker.name
    records_sampling_masks = True

    def __init__(
        self,
        engine: TrainingModel,
        tokenizer: "PreTrainedTokenizerBase | None",
        cfg: RolloutConfig,
    ) -> None:
        config = convert_config(RolloutConfig, cfg)
        if not all(map(zero.is_sharded, find_language_model(engine).parameters())):
            raise InputError("tensor_parallel needs a DeepSpeed engine in ZeRO stage 3.")
        world_size = dist.get_world_size()
        if world_size % config.tensor_parallel:
            raise InputError(
                f"tensor_parallel must divide the {world_size} ranks; got {config.tensor_parallel}."
            )
        self._tp_group = get_tp_group(config.tensor_parallel)
        self._worker = TensorParallelWorker(engine, tokenizer, config, self._tp_group)
        super().__init__(self._worker.tokenizer, self._worker.limits, self._worker.config)
        self.images = self._worker.images
        if self._tp_group.tp_rank == 0:
            # Only one rank reports the group's work, so that it is counted once.
            self.stats = self._worker.stats

        self._id_counter = itertools.count()
        self._request_ids: dict[Completion, int] = {}
        # These two go into the next `SchedulerDelta`.
        self._added: dict[int, Completion] = {}
        self._aborted: list[int] = []
        # The worker runs a copy of each of the group's requests, listed by tp_rank and request id.
        self._worker_requests: dict[tuple[int, int], Completion] = {}
        self._last_logprobs: list[float] = []

    @contextlib.contextmanager
    def awake(self) -> Iterator[None]:
        was_awake = self._is_awake
        with self._worker.awake(), super().awake():
            yield
            if not was_awake:
                self.interrupt()
                self._wait_for_group()

    def generate(self, request: RolloutRequest, sampling: SamplingConfig) -> RolloutBatch:
        """All ranks must call this, each with its own prompts."""
        result: RolloutBatch | ValueError
        with self.awake():
            try:
                result = super().generate(request, sampling)
            except ValueError as error:
                # The other ranks still need this rank's shard, so the error must wait.
                result = error
            self._wait_for_group()
        if isinstance(result, ValueError):
            raise result
        return result

    def sync_weights(self, step: int) -> None:
        self.version = step
        self._worker.sync_weights(step)

    def shutdown(self) -> None:
        self._worker.shutdown()

    @property
    def is_busy(self) -> bool:
        return bool(self._unfinished or self._worker_requests)

    def step(self) -> list[Completion]:
        """Steps even if this rank has no request, because another may have."""
        self._advance()
        return self._pop_finished()

    def drain(self) -> Iterator[list[Completion]]:
        all_idle = False
        while not all_idle:
            all_idle = self._step_group(is_idle=True)
            yield self._pop_finished()

    def _advance(self) -> None:
        self._step_group()

    def _sleep(self) -> None:
        self._worker_requests = {}
        self._aborted = []

    def _add_request(self, completion: Completion) -> None:
        self._worker.check_fits(completion)
        request_id = next(self._id_counter)
        self._request_ids[completion] = request_id
        self._added[request_id] = completion

    def _remove_request(self, completion: Completion) -> None:
        request_id = self._request_ids.pop(completion)
        if request_id in self._added:
            # No worker has heard of it yet.
            del self._added[request_id]
        elif completion.finish_reason == "interrupted":
            self._aborted.append(request_id)

    def _compute_logprobs(self, token_ids: list[int], temperature: float) -> list[float]:
        self._step_group(LogprobsRequest(token_ids, temperature))
        return self._last_logprobs

    def _step_group(
        self, logprobs_request: LogprobsRequest | None = None, is_idle: bool = False
    ) -> bool:
        """Applies all ranks' deltas, and decodes one burst.

        Returns:
            True if all ranks are idle, in which case nothing has been decoded.
        """
        deltas = self._gather_deltas(logprobs_request, is_idle)
        for tp_rank, delta in enumerate(deltas):
            self._apply_delta(tp_rank, delta)
        if all(delta.is_idle for delta in deltas):
            return True
        if self._worker.step():
            self._collect_finished()
        return False

    def _gather_deltas(
        self, logprobs_request: LogprobsRequest | None, is_idle: bool
    ) -> list[SchedulerDelta]:
        own_delta = SchedulerDelta(self._aborted, self._added, logprobs_request, is_idle)
        self._added = {}
        self._aborted = []
        deltas = self._tp_group.all_gather_object(own_delta)
        # A shallow copy shares its lists with the caller's request, so the worker fills in both.
        copies = {request_id: replace(request) for request_id, request in own_delta.added.items()}
        deltas[self._tp_group.tp_rank] = own_delta._replace(added=copies)
        return deltas

    def _apply_delta(self, tp_rank: int, delta: SchedulerDelta) -> None:
        for request_id in delta.aborted:
            self._worker.interrupt(self._worker_requests.pop((tp_rank, request_id)))
        for request_id, request in delta.added.items():
            self._worker.add_checked_request(request)
            self._worker_requests[tp_rank, request_id] = request
        if delta.logprobs_request:
            logprobs = self._worker.logprobs(*delta.logprobs_request)
            if tp_rank == self._tp_group.tp_rank:
                self._last_logprobs = logprobs

    def _collect_finished(self) -> None:
        """Finishes this rank's requests whose copies have finished, and forgets all such copies."""
        tp_rank = self._tp_group.tp_rank
        for completion, request_id in list(self._request_ids.items()):
            finish_reason = self._worker_requests[tp_rank, request_id].finish_reason
            if finish_reason:
                self._finish_request(completion, finish_reason)
        self._worker_requests = {
            key: request
            for key, request in self._worker_requests.items()
            if request.finish_reason is None
        }

    def _pop_finished(self) -> list[Completion]:
        finished = self._finished_in_step
        self._finished_in_step = []
        return finished

    def _wait_for_group(self) -> None:
        for _ in self.drain():
            pass
