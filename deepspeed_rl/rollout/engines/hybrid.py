"""The hybrid engine: continuous batching over a paged KV cache, on the training weights."""

from transformers import PreTrainedModel

from ...model.attention import PACKED
from ...model.compatibility import description_of, examine_images
from ...model.forward import compile_layers, use_decode_products
from ...model.image_reader import ImageReader
from ...model.merging import MergedProducts
from ...model.packed_model import use_our_routes
from ...model.tracing import UnsupportedModel
from ...model.twin import Twin
from ...model.vision import shift_after
from .. import graphs
from ..base import Completion
from ..decoder import Burst, Decoder
from ..kv_cache import KVCache
from ..prefill import prefill
from ..routes import RouteLog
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
        if self._processor and not self._description.vision:
            reader = ImageReader(self._processor, twin.model.config.image_token_id)
            self._description = examine_images(twin.model, self._description, reader)
        self.images = self._description.vision.reader if self._description.vision else None
        use_our_routes(twin.model, self._description)
        if twin.device.type == "cpu":
            use_decode_products(twin.model)
        self._products = MergedProducts(twin.model)
        self._use_graphs = config.use_graph_capture and graphs.can_capture(twin.device)
        if self._use_graphs if config.compile is None else config.compile:
            compile_layers(twin.model)
        self._scheduler = Scheduler(config.max_batch_size)
        self._queued: Burst | None = None
        records_routes = config.routing_replay and self._description.routers
        self._routes = RouteLog(twin.model, self._description) if records_routes else None
        self._build_cache(twin.model, ring_size=0)

    def _build_cache(self, model: PreTrainedModel, ring_size: int) -> None:
        config = self.config
        self._cache = KVCache(model, self._description, config, ring_size)
        slots = config.max_batch_size * min(self.limits.context, self._cache.max_slots)
        self._decoder = Decoder(model, slots, self._use_graphs, config.new_tokens_per_chunk, self._routes)

    def shutdown(self) -> None:
        was_built = self._twin is not None
        super().shutdown()
        if was_built:
            del self._cache, self._decoder, self._products, self._routes

    def _wake(self) -> None:
        super()._wake()
        self._products.refresh()
        self._wake_cache()

    def _wake_cache(self) -> None:
        with decoding(self._decoder.device):
            self._cache.wake()
        self._scheduler.reset(self._cache.capacity, self._cache.places, self._open)

    def _sleep(self) -> None:
        super()._sleep()
        if self._twin:
            self._products.release()
            self._release_cache()

    def _release_cache(self) -> None:
        self._scheduler.reset(0)
        self._queued = None
        self._decoder.release()
        self._cache.release()
        if self._routes:
            self._routes.reset()

    def _admit(self, completion: Completion) -> None:
        longest = len(completion.prompt_ids) + completion.sampling.max_new_tokens
        if not self._cache.ring_size and (ring_size := self._description.ring_size(longest)):
            self._release_cache()  # once: shorter sequences are better off sharing their prompts' slots
            with decoding(self._decoder.device):
                self._build_cache(self._decoder.model, ring_size)
            self._wake_cache()
        self._scheduler.add(completion)

    def _dismiss(self, completion: Completion) -> None:
        self._scheduler.remove(completion)
        if not self._scheduler.running:
            self._queued = None

    def _abort(self, error: BaseException) -> None:
        self._scheduler.reset(self._cache.capacity, self._cache.places)  # the tree may list KV that was never written
        super()._abort(error)

    def _advance(self) -> None:
        """Reads one burst. A GPU gets the next one first, so that it works while the host does."""
        burst = self._queued or self._queue_burst()
        self._queued = self._queue_burst() if self._decoder.overlaps else None
        if burst is None:
            return
        results, log = burst.read(), self._routes
        if log:
            log.catch_up(burst.prefills, self._scheduler.pool.touched)
        for sequence, tokens, logprobs, routes in results:
            if self._scheduler.running.get(sequence.completion) is sequence:  # it may have left meanwhile
                if log:
                    log.note_steps(sequence, routes)
                self._record(sequence.completion, tokens, logprobs)
                if log:
                    log.hand_over(sequence)

    def _queue_burst(self) -> Burst | None:
        """None if the burst under way will end all sequences."""
        scheduler, decoder = self._scheduler, self._decoder
        prefills = scheduler.schedule(decoder.burst)
        sequences = [s for s in scheduler.running.values() if remaining(s.completion) > s.ahead]
        if not sequences:
            return None
        with decoding(decoder.device):
            self._cache.back(scheduler.pool.touched, scheduler.places.touched if scheduler.places else 0)
            prefill(
                decoder.model, self._cache, prefills, self.config.prefill_tokens, self._routes, self._description.vision
            )
            for sequence in sequences:
                if self.images and sequence.shift is None:
                    sequence.shift = shift_after(decoder.model, self.images, sequence.completion.images)
            burst = decoder.start(sequences)
        self.stats.update(prefill_tokens=sum(len(p.tokens) for p in prefills), decode_steps=burst.steps)
        return burst
