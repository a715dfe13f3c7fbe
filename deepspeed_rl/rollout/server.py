"""Lets any thread call an engine that one thread owns."""

import functools
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Protocol, TypeVar

from deepspeed_rl.concurrency.threads import resolve_future
from deepspeed_rl.config.rollout import SamplingConfig
from deepspeed_rl.rollout.base import Completion
from deepspeed_rl.rollout.streaming import StreamingEngine
from deepspeed_rl.types import Prompt

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from deepspeed_rl.rollout.journal import Journal

T = TypeVar("T")

# It is called with all of a response's token ids so far, whenever there are new ones.
TokenCallback = Callable[[list[int]], None]

POLL_SECONDS = 0.01

# These are the values of `limited_by`, worded for error messages.
CONTEXT = "the context"
KV_CACHE = "the KV cache"


class ModelService(Protocol):
    """A model as a workflow reaches it, whether in this process or in a trainer's rank elsewhere.

    Attributes:
        max_tokens: The most tokens of a prompt and its response together.
        limited_by: What sets that limit: `CONTEXT` or `KV_CACHE`.
    """

    tokenizer: "PreTrainedTokenizerBase"
    max_tokens: int
    limited_by: str

    @property
    def version(self) -> int: ...

    @property
    def is_serving(self) -> bool: ...

    def generate(
        self, prompt: Prompt, sampling: SamplingConfig, token_callback: TokenCallback | None = None
    ) -> Future[Completion]: ...

    def logprobs(self, tokens: Sequence[int], temperature: float) -> Future[list[float]]: ...


class EngineServer:
    """Queues calls from any thread, until the engine's thread runs them in `serve`.

    Requests that are unfinished when serving stops go on later, under the new weights.

    Attributes:
        journal: If it is set, all requests pass through it.
    """

    def __init__(self, engine: StreamingEngine, host: "EngineServer | None" = None) -> None:
        """A server with a `host`, such as an auxiliary model's, is served whenever its host is."""
        self.engine = engine
        self.tokenizer = engine.tokenizer
        self.is_serving = False
        self.journal: Journal | None = None

        self.max_tokens = engine.limits.context
        self.limited_by = CONTEXT
        # A sequence's last token has no KV, so it may be one token longer than the cache.
        cache_tokens = engine.config.kv_cache_tokens
        if cache_tokens and cache_tokens + 1 < self.max_tokens:
            self.max_tokens = cache_tokens + 1
            self.limited_by = KV_CACHE

        self._unfinished: dict[Completion, Future[Completion]] = {}
        # Each callback is listed with the number of tokens that it has seen.
        self._token_callbacks: dict[Completion, tuple[TokenCallback, int]] = {}
        self._serving_lock = threading.RLock()
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        # These are this server and those that it hosts.
        self._servers = [self]
        if host:
            self._inbox = host._inbox
            host._servers.append(self)

    @property
    def version(self) -> int:
        return self.engine.version

    def shorten_context(self, tokens: int) -> None:
        """Lowers `max_tokens`, for example to the context of another model that reads the text."""
        if tokens < self.max_tokens:
            self.max_tokens = tokens
            self.limited_by = CONTEXT

    # Any thread may call these.

    def generate(
        self, prompt: Prompt, sampling: SamplingConfig, token_callback: TokenCallback | None = None
    ) -> Future[Completion]:
        """Queues one request. Cancelling the future interrupts it."""
        future: Future[Completion] = Future()
        self._post_call(
            future, lambda: self._start_request(future, prompt, sampling, token_callback)
        )
        return future

    def logprobs(self, tokens: Sequence[int], temperature: float) -> Future[list[float]]:
        """Queues a call of the engine's `logprobs`."""
        future: Future[list[float]] = Future()
        self._post_call(
            future, lambda: resolve_future(future, self.engine.logprobs(tokens, temperature))
        )
        return future

    def call(self, function: Callable[[], T]) -> Future[T]:
        """Queues a call of any function in the engine's thread. Decoding waits for it."""
        future: Future[T] = Future()

        def run_call() -> None:
            try:
                if not future.cancelled():
                    resolve_future(future, function())
            except Exception as error:
                resolve_future(future, error)

        self._inbox.put(run_call)
        return future

    def notify(self, *_: object) -> None:
        """Makes `serve` check its condition at once. It can be a future's done callback."""
        self._inbox.put(lambda: None)

    def _post_call(self, future: Future[T], call: Callable[[], None]) -> None:
        def run_call() -> None:
            try:
                if not future.cancelled():
                    call()
            except (ValueError, TypeError) as error:
                # These are the caller's fault. Any other error stops the serving thread.
                resolve_future(future, error)

        self._inbox.put(run_call)

    def _post_close_if_cancelled(self, completion: Completion, future: Future[Completion]) -> None:
        if future.cancelled():
            self._inbox.put(lambda: self._close_request(completion))

    # The engine's thread calls these.

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Makes the calling thread the engines' owner, wakes them, and resumes their requests."""
        with self._serving_lock, ExitStack() as stack:
            for server in self._servers:
                if not server.is_serving:
                    stack.enter_context(server._wake_engine())
            yield

    def serve(self, until: Callable[[], bool]) -> None:
        """Runs the queued calls and steps the engines, until `until()` is true.

        If several threads call this, they take turns, and each serves the others' requests too.
        """
        while not self._serving_lock.acquire(timeout=POLL_SECONDS):
            if until():
                return
        try:
            with self.awake():
                while not until():
                    is_idle = not any(server.engine.is_busy for server in self._servers)
                    self._run_queued_calls(block=is_idle)
                    for server in self._servers:
                        server._send_outputs(server.engine.step())
        finally:
            self._serving_lock.release()

    def drain(self) -> None:
        """Under tensor parallelism, keeps stepping until the group's other ranks call this too."""
        for finished in self.engine.drain():
            self._send_outputs(finished)

    def close_cancelled_requests(self) -> None:
        """Closes them without serving, so that the next flip does not resume them."""
        for server in self._servers:
            for completion, future in list(server._unfinished.items()):
                if future.cancelled():
                    server._close_request(completion)

    @contextmanager
    def _wake_engine(self) -> Iterator[None]:
        with self.engine.awake():
            self.is_serving = True
            try:
                for completion in self._unfinished:
                    # It is still running if the caller has kept the engine awake.
                    if completion.finish_reason == "interrupted":
                        self.engine.resume(completion)
                yield
            finally:
                self.is_serving = False

    def _run_queued_calls(self, block: bool) -> None:
        """Empties the inbox. With `block`, it waits a moment for the first call."""
        while True:
            try:
                call = self._inbox.get(block, POLL_SECONDS)
            except queue.Empty:
                return
            call()
            block = False

    def _start_request(
        self,
        future: Future[Completion],
        prompt: Prompt,
        sampling: SamplingConfig,
        token_callback: TokenCallback | None,
    ) -> None:
        if self.journal:
            completion = self.journal.submit(self.engine, prompt, sampling)
        else:
            completion = self.engine.submit(prompt, sampling)
        if completion.finish_reason:
            # The journal had the whole response.
            resolve_future(future, completion)
            return
        self._unfinished[completion] = future
        if token_callback:
            self._token_callbacks[completion] = (token_callback, 0)
        future.add_done_callback(functools.partial(self._post_close_if_cancelled, completion))

    def _send_outputs(self, finished: list[Completion]) -> None:
        """Streams new tokens to their callbacks, and resolves the finished requests' futures."""
        for completion, (callback, num_seen) in self._token_callbacks.items():
            if len(completion.generated_ids) > num_seen:
                self._token_callbacks[completion] = (callback, len(completion.generated_ids))
                callback(completion.generated_ids.copy())
        for completion in finished:
            self._close_request(completion)

    def _close_request(self, completion: Completion) -> None:
        self.engine.interrupt(completion)
        self._token_callbacks.pop(completion, None)
        future = self._unfinished.pop(completion, None)
        if future:
            resolve_future(future, completion)
