"""The hybrid engine: decodes on the training weights."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..model import zero
from ..model.attention import PACKED
from ..model.compatibility import check_packed
from ..model.forward import compile_layers, use_decode_products
from ..model.limits import ModelLimits
from ..model.twin import Twin, language_model
from . import graphs
from .base import Completion, RolloutConfig, adopt
from .decoder import Decoder
from .kv_cache import KVCache
from .prefill import prefill
from .scheduler import Scheduler
from .streaming import StreamingEngine


@contextmanager
def decoding(device: torch.device) -> Iterator[None]:
    """The same conditions whatever the caller has set: graphs and buffers outlive the call."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        torch.cuda.device(device if device.type == "cuda" else -1),
        zero.plain_linear(),
    ):
        yield


class HybridEngineRollout(StreamingEngine):
    """`engine` is a DeepSpeed engine or a plain transformers model. Under ZeRO-3, all ranks build it together."""

    name = "hybrid_engine"

    def __init__(self, engine: Any, tokenizer: Any, cfg: RolloutConfig | None = None) -> None:
        self._source = language_model(engine)
        super().__init__(tokenizer, ModelLimits.of(self._source.config, tokenizer, self._source.generation_config))
        self.config = adopt(RolloutConfig, cfg)
        self.stats: Counter[str] = Counter()
        self._scheduler = Scheduler(self.config.max_batch_size)
        self._twin: Twin | None = None
        self._build()

    def _build(self) -> Twin:
        with torch.inference_mode(False):
            twin = Twin(self._source, PACKED)
        with decoding(twin.device):
            try:
                twin.gather()
                shapes = check_packed(twin.model)
            finally:
                twin.release()
            if twin.device.type == "cpu":
                use_decode_products(twin.model)
            use_graphs = self.config.use_graph_capture and graphs.can_capture(twin.device)
            if use_graphs if self.config.compile is None else self.config.compile:
                compile_layers(twin.model)
            self._cache = KVCache(twin.model, shapes, self.config.kv_cache_tokens)
            longest = min(self.limits.context, self._cache.max_slots)
            self._decoder = Decoder(twin.model, self.config.max_batch_size * longest, use_graphs)
        self._twin = twin
        return twin

    def shutdown(self) -> None:
        """Drops the graphs and the twin. A later call builds them again."""
        if self._is_awake:
            raise RuntimeError("Leave `with rollout.awake():` before shutting the engine down.")
        if self._twin:
            del self._cache, self._decoder
            self._twin = None

    def _wake(self) -> None:
        twin = self._twin if self._twin and not self._twin.is_stale() else self._build()
        with decoding(twin.device):
            twin.gather()
        self._cache.wake()
        self._scheduler.reset(self._cache.capacity)

    def _sleep(self) -> None:
        self._scheduler.reset(0)
        if self._twin:
            for memory in self._decoder, self._cache, self._twin:
                memory.release()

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
