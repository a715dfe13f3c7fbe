"""The hybrid engine: continuous batching over a paged KV cache, on the training weights."""

from ..model.attention import PACKED
from ..model.compatibility import check_packed
from ..model.forward import compile_layers, use_decode_products
from ..model.twin import Twin
from . import graphs
from .base import Completion
from .decoder import Decoder
from .kv_cache import KVCache
from .local import LocalEngine, decoding
from .prefill import prefill
from .scheduler import Scheduler


class HybridEngineRollout(LocalEngine):
    """Raises `UnsupportedModel` where packed attention would not give the plain forward's logits."""

    name = "hybrid_engine"

    def _attention(self) -> str:
        return PACKED

    def _build(self, twin: Twin) -> None:
        config, shapes = self.config, check_packed(twin.model)
        if twin.device.type == "cpu":
            use_decode_products(twin.model)
        use_graphs = config.use_graph_capture and graphs.can_capture(twin.device)
        if use_graphs if config.compile is None else config.compile:
            compile_layers(twin.model)
        self._scheduler = Scheduler(config.max_batch_size)
        self._cache = KVCache(twin.model, shapes, config.kv_cache_tokens)
        longest = min(self.limits.context, self._cache.max_slots)
        self._decoder = Decoder(twin.model, config.max_batch_size * longest, use_graphs, config.new_tokens_per_chunk)

    def shutdown(self) -> None:
        was_built = self._twin is not None
        super().shutdown()
        if was_built:
            del self._cache, self._decoder

    def _wake(self) -> None:
        super()._wake()
        self._cache.wake()
        self._scheduler.reset(self._cache.capacity, self._open)

    def _sleep(self) -> None:
        super()._sleep()
        if self._twin:
            self._scheduler.reset(0)
            self._decoder.release()
            self._cache.release()

    def _admit(self, completion: Completion) -> None:
        self._scheduler.add(completion)

    def _dismiss(self, completion: Completion) -> None:
        self._scheduler.remove(completion)

    def _abort(self, error: BaseException) -> None:
        self._scheduler.reset(self._cache.capacity)  # the tree may list KV that was never written
        super()._abort(error)

    def _advance(self) -> None:
        scheduler, decoder = self._scheduler, self._decoder
        prefills = scheduler.schedule(decoder.burst)
        sequences = list(scheduler.running.values())
        with decoding(decoder.device):
            self._cache.back(scheduler.pool.touched)
            prefill(decoder.model, prefills, self.config.prefill_tokens)
            results = list(decoder.run(sequences))
        self.stats.update(prefill_tokens=sum(len(p.tokens) for p in prefills), decode_steps=len(results[0][0]))
        for sequence, (tokens, logprobs) in zip(sequences, results, strict=True):
            self._record(sequence.completion, tokens, logprobs)
