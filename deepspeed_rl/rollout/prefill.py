"""Computes the KV of prompts, many to a forward pass, and long ones in chunks."""

from collections.abc import Iterator
from contextlib import nullcontext

import numpy as np
import torch
from transformers import PreTrainedModel

from ..kernels.tuning import TUNING
from ..model.forward import hidden_states
from ..model.layouts import lay_out
from .kv_cache import KVCache
from .routes import RouteLog
from .slots import Prefill

KEYS_PER_TOKEN = 16  # on a CPU a pass copies the keys that it sees, so cached prefixes need a bound too


def _passes(prefills: list[Prefill], budget: int) -> Iterator[list[Prefill]]:
    batch: list[Prefill] = []
    tokens_in_batch = keys_in_batch = 0
    for tokens, slots, source, place in prefills:
        done = 0
        while done < len(tokens):
            must_wait = source and any(earlier.place == source for earlier in batch)
            if must_wait or tokens_in_batch == budget or keys_in_batch >= KEYS_PER_TOKEN * budget:
                yield batch
                batch, tokens_in_batch, keys_in_batch = [], 0, 0
            chunk = tokens[done : done + budget - tokens_in_batch]
            done += len(chunk)
            batch.append(Prefill(chunk, slots[: len(slots) - len(tokens) + done], source, place))
            tokens_in_batch += len(chunk)
            keys_in_batch += len(batch[-1].slots)
            source = place
    if batch:
        yield batch


def prefill(model: PreTrainedModel, cache: KVCache, prefills: list[Prefill], budget: int, log: RouteLog | None) -> None:
    """No logits are needed: a prompt's last token goes through the decode step."""
    for batch in _passes(prefills, budget):
        cache.copy_states(batch)
        runs, keys = [np.asarray(p.tokens) for p in batch], [np.asarray(p.slots) for p in batch]
        is_several = sum(map(len, runs)) > 1  # torch.compile would specialise on 1
        is_compiled = TUNING.compiled_prefill and cache.is_plain and is_several
        with nullcontext() if is_compiled else torch.compiler.set_stance("force_eager"):
            hidden_states(model, lay_out(runs, keys, model.device, [p.place for p in batch]))
        if log:
            log.note_prefill(batch)
    cache.copy_states([p for p in prefills if not p.tokens])
