"""Keeps vLLM, which expects a process of its own, from changing the one that trains."""

import logging
import random
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import TYPE_CHECKING
from unittest import mock

import numpy as np
import torch

if TYPE_CHECKING:
    from vllm import LLMEngine

# These warnings mean nothing here. We send tokens, not chats. A rotary embedding and a tied head
# have no weights of their own, and vLLM reports weights that are really missing in another line.
_FALSE_ALARMS = {
    "vllm.renderers.base": ("Chat template warmup failed",),
    "vllm.model_executor.model_loader.reload.layerwise": (
        "RotaryEmbedding: Failed to load weights",
        "ParallelLMHead: Failed to load weights",
    ),
}
_running: set["LLMEngine"] = set()


def hide_false_alarms() -> None:
    """Drops a traceback that vLLM would log at its start, and a warning at each weight update."""
    for name in _FALSE_ALARMS:
        logging.getLogger(name).addFilter(_is_worth_logging)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    return not record.getMessage().endswith(_FALSE_ALARMS[record.name])


@contextmanager
def keep_random_state() -> Iterator[None]:
    """Restores the global generators, which vLLM seeds with 0 when it starts."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def own_engine(owner: object, vllm: ModuleType, llm: "LLMEngine") -> weakref.finalize:
    """Returns a finalizer that ends `llm` when it is called, or when `owner` is collected.

    It holds `llm` until then, so that vLLM's own finalizer never runs. That one would destroy
    torch's default process group.
    """
    _running.add(llm)
    return weakref.finalize(owner, _shut_down, vllm, llm)


def _shut_down(vllm: ModuleType, llm: "LLMEngine") -> None:
    _running.remove(llm)
    parallel_state = vllm.distributed.parallel_state
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(parallel_state, "destroy_distributed_environment"))
        # All engines of a process share these groups, and they end with the default one.
        if _running or not torch.distributed.is_initialized():
            stack.enter_context(mock.patch.object(parallel_state, "destroy_model_parallel"))
        llm.engine_core.shutdown()
