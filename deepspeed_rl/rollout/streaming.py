"""The base class of the built-in engines: requests arrive and finish at any time."""

import asyncio
import functools
import operator
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, TypeAlias

import torch
import torch.distributed as dist

from deepspeed_rl.config.rollout import RolloutConfig, SamplingConfig
from deepspeed_rl.errors import BadRequest
from deepspeed_rl.model.limits import ModelLimits
from deepspeed_rl.rollout.base import (
    MAX_EOS_IDS,
    Completion,
    FinishReason,
    RolloutBatch,
    RolloutEngine,
    RolloutRequest,
    convert_config,
)
from deepspeed_rl.rollout.batches import build_batch, unpad_prompts
from deepspeed_rl.rollout.stopping import check_stop
from deepspeed_rl.seeds import derive_seed
from deepspeed_rl.tokenization.vocabulary import Vocabulary
from deepspeed_rl.types import Prompt

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from deepspeed_rl.multimodal.image_reader import ImageReader

# It resolves to the requests that a step has finished, or to the error that the step has raised.
StepFuture: TypeAlias = asyncio.Future[list[Completion] | Exception]


class StreamingEngine(RolloutEngine):
    """An engine with `submit` and `step`, like vLLM's `LLMEngine`, and `generate` on top of them.

    A subclass implements `_advance`, and overrides those of the other hooks that it needs. An
    engine is not thread-safe: one thread owns it, and with it the device.

    Attributes:
        tokenizer: It may be None, but then requests cannot have stop strings.
        images: The reader of prompts' images, if the engine can take any.
        stats: The counts of "prefill_tokens", "sampled_tokens" and "decode_steps" so far.
        version: The policy version that new tokens carry.
    """

    # True if the replies come from a script, not from a model.
    is_scripted = False
    # True if the engine fills in `Completion.sampling_masks`, given a `sampling_mask_width`.
    records_sampling_masks = False

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase | None",
        limits: ModelLimits,
        cfg: RolloutConfig | None,
    ) -> None:
        self.tokenizer: PreTrainedTokenizerBase = tokenizer
        self.limits = limits
        self.config = convert_config(RolloutConfig, cfg)
        self.images: ImageReader | None = None
        self.stats: Counter[str] = Counter()
        self.version = 0
        self._is_awake = False
        # The requests are in order of arrival. Each has the future of its async caller, if any.
        self._unfinished: dict[Completion, asyncio.Future[Completion] | None] = {}
        self._finished_in_step: list[Completion] = []
        self._next_step: StepFuture | None = None

    # Hooks for subclasses.

    @abstractmethod
    def _advance(self) -> None:
        """Decodes the unfinished requests for a moment, and calls `_append_tokens` for each."""

    def _wake(self) -> None:
        """Acquires the current weights, and memory to decode with."""

    def _sleep(self) -> None:
        """Frees that memory and forgets all cached KV. Some requests may still be unfinished."""

    def _add_request(self, completion: Completion) -> None:
        """Is called for a new or resumed request. Raises `ValueError` if it can never run."""

    def _remove_request(self, completion: Completion) -> None:
        """Is called when a request has finished or been interrupted."""

    def _compute_logprobs(self, token_ids: list[int], temperature: float) -> list[float]:
        raise ValueError(f"The {self.name!r} engine cannot score given tokens.")

    # The weights and the memory.

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Holds the weights and the KV cache. Leaving it interrupts the unfinished requests.

        Under ZeRO-3, all ranks must enter it together. It may be nested.
        """
        if self._is_awake:
            yield
            return
        try:
            self._wake()
            self._is_awake = True
            yield
        finally:
            self.interrupt()
            self._is_awake = False
            self._sleep()

    def sync_weights(self, step: int) -> None:
        self.version = step
        if self._is_awake:
            self._sleep()
            self._wake()

    def shutdown(self) -> None:
        if self._is_awake:
            raise RuntimeError("Leave `with rollout.awake():` before shutting the engine down.")

    # Streaming.

    def submit(self, prompt_ids: Prompt | Sequence[int], sampling: SamplingConfig) -> Completion:
        """Queues one request, and returns a `Completion` that fills in as `step` is called."""
        if type(sampling) is not SamplingConfig:
            sampling = convert_config(SamplingConfig, sampling)
        return self._submit(prompt_ids, sampling, label="Request")

    def step(self) -> list[Completion]:
        """Decodes for a moment, and returns the requests that have finished."""
        self._finished_in_step = []
        try:
            if self._unfinished:
                self._advance()
        except BaseException as error:
            self._fail_requests(error)
            raise
        return self._finished_in_step

    @property
    def is_busy(self) -> bool:
        """True if `step` has work to do."""
        return bool(self._unfinished)

    def interrupt(self, completion: Completion | None = None) -> list[Completion]:
        """Pauses one request or all, and returns those that were unfinished.

        They keep the tokens that they have generated.
        """
        if completion is None:
            interrupted = list(self._unfinished)
        elif completion in self._unfinished:
            interrupted = [completion]
        else:
            interrupted = []
        for request in interrupted:
            self._dequeue(request, "interrupted")
        return interrupted

    def resume(self, completion: Completion) -> Completion:
        """Queues an interrupted request again, with what is left of its `max_new_tokens`."""
        if completion.finish_reason != "interrupted":
            state = completion.finish_reason or "unfinished"
            raise ValueError(f"Only an interrupted request can resume; this one is {state}.")
        self._enqueue(completion)
        return completion

    def drain(self) -> Iterator[list[Completion]]:
        """Keeps stepping until all ranks that decode with this one are ready to stop.

        Exhaust it before any other collective. It yields the requests that each step finishes, and
        nothing without tensor parallelism.
        """
        return iter(())

    def logprobs(self, tokens: Sequence[int], temperature: float = 1.0) -> list[float]:
        """Returns the log-probability of every token but the first, under the current weights."""
        token_ids = list(map(operator.index, tokens))
        self._check_token_ids(token_ids)
        if len(token_ids) > self.limits.context:
            raise ValueError(
                f"{len(token_ids)} tokens exceed the model's context of {self.limits.context}"
            )
        with self.awake():
            if len(token_ids) == 1:
                return []
            return self._compute_logprobs(token_ids, temperature)

    # Batches.

    def generate(self, request: RolloutRequest, sampling: SamplingConfig) -> RolloutBatch:
        sampling = convert_config(SamplingConfig, sampling)
        seed = _draw_seed() if sampling.seed is None else sampling.seed
        completions: list[Completion] = []
        # The engine wakes before any check, so that a rank with bad input leaves no other waiting.
        with self.awake():
            sampling.check()
            try:
                for completion in self._submit_batch(request, sampling, seed):
                    completions.append(completion)
                for completion in completions:
                    while completion.finish_reason is None:
                        self.step()
            finally:
                for completion in completions:
                    self.interrupt(completion)
        return build_batch(request, completions, sampling.n_samples_per_prompt, self.limits.pad_id)

    def _submit_batch(
        self, request: RolloutRequest, sampling: SamplingConfig, seed: int
    ) -> Iterator[Completion]:
        """Yields each sample as it is submitted, so the caller has it even if a later row fails."""
        # DeepSpeed's own request has no images.
        images_by_row = getattr(request, "images", None)
        num_samples: Counter[int] = Counter()
        for row, token_ids in enumerate(unpad_prompts(request)):
            label = f"Row {row}"
            prompt = Prompt(token_ids)
            if images_by_row and images_by_row[row]:
                prompt = self._build_image_prompt(token_ids, images_by_row[row], label)
            # Seeds derive from the prompt, not from its row, so the batch's order does not matter.
            image_keys = [image.key for image in prompt.images]
            prompt_seed = derive_seed(seed, *prompt.token_ids, *image_keys)
            for _ in range(sampling.n_samples_per_prompt):
                num_samples[prompt_seed] += 1
                sample_seed = derive_seed(prompt_seed, num_samples[prompt_seed])
                one_sample = replace(sampling, n_samples_per_prompt=1, seed=sample_seed)
                yield self._submit(prompt, one_sample, label)

    def _build_image_prompt(
        self, token_ids: list[int], images: Sequence[object], label: str
    ) -> Prompt:
        if self.images is None:
            raise BadRequest(
                f"{label}: images need the hybrid engine, "
                "built with the model's processor as its tokenizer"
            )
        try:
            prompt_images = [self.images.read(image) for image in images]
            return self.images.build_prompt(token_ids, prompt_images)
        except ValueError as error:
            raise BadRequest(f"{label}: {error}") from None

    # asyncio.

    async def generate_async(
        self, prompt_ids: Prompt | Sequence[int], sampling: SamplingConfig
    ) -> Completion:
        """Returns one response. Concurrent calls share batches, and cancelling interrupts it."""
        return await self._wait_until_done(self.submit(prompt_ids, sampling))

    async def resume_async(self, completion: Completion) -> Completion:
        """Resumes an interrupted request, and waits for it like `generate_async`."""
        return await self._wait_until_done(self.resume(completion))

    def step_soon(self) -> StepFuture:
        """Schedules one `step` for all callers, after the event loop's other ready tasks."""
        loop = asyncio.get_running_loop()
        if self._next_step is None or self._next_step.get_loop() is not loop:
            self._next_step = loop.create_future()
            loop.call_soon(self._run_scheduled_step, self._next_step)
        return self._next_step

    def _run_scheduled_step(self, future: StepFuture) -> None:
        self._next_step = None
        try:
            future.set_result(self.step())
        except Exception as error:
            # It is a result, not an exception, because `step` has already failed every waiter.
            future.set_result(error)
        has_waiters = any(self._unfinished.values())
        if has_waiters:
            self.step_soon()

    async def _wait_until_done(self, completion: Completion) -> Completion:
        waiter = asyncio.get_running_loop().create_future()
        self._unfinished[completion] = waiter
        self.step_soon()
        try:
            return await waiter
        finally:
            was_cancelled = self._unfinished.get(completion) is waiter
            if was_cancelled:
                self.interrupt(completion)

    # The life of a request.

    def _submit(
        self, prompt: Prompt | Sequence[int], sampling: SamplingConfig, label: str
    ) -> Completion:
        try:
            completion = self._create_completion(prompt, sampling)
            self._check_request(completion)
            self._enqueue(completion)
        except ValueError as error:
            raise BadRequest(f"{label}: {error}") from None
        return completion

    def _create_completion(
        self, prompt: Prompt | Sequence[int], sampling: SamplingConfig
    ) -> Completion:
        images = []
        routed_experts = bytearray()
        if isinstance(prompt, Prompt):
            images = prompt.images
            routed_experts += prompt.routed_experts
            prompt = prompt.token_ids
        # A tensor or an array converts much faster as a whole.
        token_ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        eos_ids = self.limits.eos_ids
        if sampling.eos_token_ids is not None:
            eos_ids = tuple(sampling.eos_token_ids)
        seed = _draw_seed() if sampling.seed is None else sampling.seed % 2**63
        sampling = replace(sampling, eos_token_ids=eos_ids, seed=seed)
        prompt_ids = list(map(operator.index, token_ids))
        return Completion(prompt_ids, sampling, routed_experts=routed_experts, images=images)

    def _check_request(self, completion: Completion) -> None:
        sampling = completion.sampling
        sampling.check()
        if sampling.n_samples_per_prompt != 1:
            raise ValueError(
                "n_samples_per_prompt must be 1 here. "
                "Send the prompt once for each sample; it is computed only once."
            )
        if sampling.stop and self.tokenizer is None:
            raise ValueError("stop strings need an engine that was built with a tokenizer")
        self._check_token_ids(completion.prompt_ids)
        prompt_length = len(completion.prompt_ids)
        if prompt_length + sampling.max_new_tokens > self.limits.context:
            raise ValueError(
                f"{prompt_length} prompt tokens + {sampling.max_new_tokens} new ones "
                f"exceed the model's context of {self.limits.context}"
            )
        eos_ids = list(sampling.eos_token_ids or ())
        if len(eos_ids) > MAX_EOS_IDS or min(eos_ids, default=0) < 0:
            raise ValueError(
                f"eos_token_ids may hold at most {MAX_EOS_IDS} ids, none negative; got {eos_ids}"
            )
        num_banned = len(sampling.suppress_tokens) + (
            len(eos_ids) if sampling.min_new_tokens else 0
        )
        if num_banned > MAX_EOS_IDS:
            raise ValueError(
                f"suppress_tokens, and with min_new_tokens the EOS tokens, may be {MAX_EOS_IDS} "
                f"at most; got {num_banned}"
            )

    def _check_token_ids(self, token_ids: list[int]) -> None:
        if not token_ids:
            raise ValueError("the prompt is empty; it needs at least 1 token")
        vocab_size = self.limits.vocab_size
        for token_id in (min(token_ids), max(token_ids)):
            if not 0 <= token_id < vocab_size:
                raise ValueError(
                    f"token id {token_id} is outside the model's vocabulary, [0, {vocab_size})"
                )

    def _enqueue(self, completion: Completion) -> None:
        if not self._is_awake:
            raise RuntimeError("Streaming calls run inside `with rollout.awake():`.")
        self._add_request(completion)
        completion.finish_reason = None
        self._unfinished[completion] = None

    def _append_tokens(
        self, completion: Completion, token_ids: list[int], logprobs: list[float]
    ) -> int:
        """Appends sampled tokens up to the first that ends the request, and then finishes it.

        Returns:
            The number of tokens that were appended.
        """
        token_bytes = self._token_bytes if completion.sampling.stop else []
        count, finish_reason = check_stop(completion, token_ids, token_bytes)
        if finish_reason:
            token_ids = token_ids[:count]
            logprobs = logprobs[:count]
        completion.generated_ids += token_ids
        completion.logprobs += logprobs
        completion.versions += [self.version] * count
        self.stats["sampled_tokens"] += count
        if finish_reason:
            self._finish_request(completion, finish_reason)
        return count

    @functools.cached_property
    def _token_bytes(self) -> list[bytes]:
        return Vocabulary(self.tokenizer).list_token_bytes(special_tokens=True)

    def _finish_request(self, completion: Completion, reason: FinishReason) -> None:
        self._dequeue(completion, reason)
        self._finished_in_step.append(completion)

    def _dequeue(self, completion: Completion, reason: FinishReason) -> None:
        completion.finish_reason = reason
        waiter = self._unfinished.pop(completion)
        self._remove_request(completion)
        if waiter and not waiter.done():
            waiter.set_result(completion)

    def _fail_requests(self, error: BaseException) -> None:
        """Passes a step's error to the async callers, and leaves every request ready to resume."""
        if isinstance(error, Exception):
            for waiter in self._unfinished.values():
                if waiter and not waiter.done():
                    waiter.set_exception(error)
        self.interrupt()

    @contextmanager
    def _hide_requests(self) -> Iterator[None]:
        """Lets the engine run requests of its own, which leave no trace in its queue or `stats`."""
        saved = (self._unfinished, self._finished_in_step, self._is_awake, self.stats)
        self._unfinished = {}
        self._is_awake = True
        self.stats = Counter()
        try:
            yield
        finally:
            self._unfinished, self._finished_in_step, self._is_awake, self.stats = saved


def _draw_seed() -> int:
    """Draws from torch's generator. Ranks get different seeds even if their generators agree."""
    random_bits = int(torch.randint(2**62, (), device="cpu"))
    rank = dist.get_rank() if dist.is_initialized() else 0
    return derive_seed(random_bits, rank)
