"""The hybrid engine: continuous batching over a paged KV cache, on the training weights."""

from ...model.attention import PACKED
from ...model.compatibility import UnsupportedModel, description_of
from ...model.forward import compile_layers, use_decode_products
from ...model.merging import MergedProducts
from ...model.twin import Twin
from .. import graphs
from ..base import Completion
from ..decoder import Burst, Decoder
from ..kv_cache import KVCache
from ..prefill import prefill
from ..scheduler import Scheduler, remaining
from .local import LocalEngine, decoding


class HybridEngineRollout(LocalEngine):
    """Raises `UnsupportedModel` where packed attention would not give the plain forward's logits."""

    name = "hybrid_engine"
    _attention = PACKED

    def _build(self, twin: Twin) -> None:
        config, self._description = self.config, description_of(twin.model)
        if not self._description.can_decode:
            raise UnsupportedModel(self._description.obstacle)
        if twin.device.type == "cpu":
            use_decode_products(twin.model)
        self._products = MergedProducts(twin.model)
        use_graphs = config.use_graph_capture and graphs.can_capture(twin.device)
        if use_graphs if config.compile is None else config.compile:
            compile_layers(twin.model)
        self._scheduler = Scheduler(config.max_batch_size)
        self._queued: Burst | None = None
        self._cache = KVCache(twin.model, self._description, config.kv_cache_tokens)
        longest = min(self.limits.context, self._cache.max_slots)
        self._decoder = Decoder(twin.model, config.max_batch_size * longest, use_graphs, config.new_tokens_per_chunk)

    def shutdown(self) -> None:
        was_built = self._twin is not None
        super().shutdown()
        if was_built:
            del self._cache, self._decoder, self._products

    def _wake(self) -> None:
        super()._wake()
        self._products.refresh()
        self._cache.wake()
        self._scheduler.reset(self._cache.capacity, self._open)

    def _sleep(self) -> None:
        super()._sleep()
        if self._twin:
            self._scheduler.reset(0)
            self._queued = None
            self._products.release()
            self._decoder.release()
            self._cache.release()

    def _admit(self, completion: Completion) -> None:
        self._scheduler.add(completion)

    def _dismiss(self, completion: Completion) -> None:
        self._scheduler.remove(completion)
        if not self._scheduler.running:
            self._queued = None

    def _abort(self, error: BaseException) -> None:
        self._scheduler.reset(self._cache.capacity)  # the tree may list KV that was never written
        super()._abort(error)

    def _advance(self) -> None:
        """Reads one burst. A GPU gets the next one first, so that it works while the host does."""
        burst = self._queued or self._queue_burst()
        self._queued = self._queue_burst() if self._decoder.overlaps else None
        for sequence, tokens, logprobs in burst.read() if burst else ():
            if self._scheduler.running.get(sequence.completion) is sequence:  # it may have left meanwhile
                self._record(sequence.completion, tokens, logprobs)

    def _queue_burst(self) -> Burst | None:
        """None if the burst under way will end all sequences."""
        scheduler, decoder = self._scheduler, self._decoder
        prefills = scheduler.schedule(decoder.burst)
        sequences = [s for s in scheduler.running.values() if remaining(s.completion) > s.ahead]
        if not sequences:
            return None
        with decoding(decoder.device):
            self._cache.back(scheduler.pool.touched)
            prefill(decoder.model, prefills, self.config.prefill_tokens)
            burst = decoder.start(sequences)
        self.stats.update(prefill_tokens=sum(len(p.tokens) for p in prefills), decode_steps=burst.steps)
        return burst
