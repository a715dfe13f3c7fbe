"""A rank's memory: how much is free, what to say when it runs out, and the allocators' settings."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from deepspeed_rl.errors import InputError, first_line

# These come from malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4
RARE_GC_THRESHOLD = 50_000  # new objects, where Python 3.11 has 700
TO_HOLD_LESS = (
    "use more ranks with zero_optimization.stage 3, set zero_optimization.offload_optimizer, "
    "or set rl.lora"
)
ADVICE = {
    "loading": f"Choose a smaller model, {TO_HOLD_LESS}",
    "decoding": (
        "Lower rl.rollout.kv_cache_tokens, rl.rollout.max_batch_size or rl.rollout.prefill_tokens"
    ),
    "training": (
        "Lower rl.micro_batch_tokens, set rl.activation_checkpointing, "
        "or lower rl.sampling.max_new_tokens"
    ),
}


class OutOfMemory(InputError, torch.OutOfMemoryError):
    """The run does not fit. The message names the settings that would make it fit."""


@contextmanager
def explain_out_of_memory(phase: str, budget: int | None = None) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        is_memory = isinstance(error, torch.OutOfMemoryError | MemoryError)
        is_memory = is_memory or "can't allocate memory" in str(error)
        if not is_memory or isinstance(error, OutOfMemory):
            raise
        detail = f" A micro-batch had up to {budget:,} tokens." if budget else ""
        raise OutOfMemory(
            f"Out of memory while {phase}. {ADVICE[phase]}.{detail} {first_line(error):.300}"
        ) from error


@contextmanager
def allocator_limit(device: torch.device, size: int) -> Iterator[None]:
    before = torch.cuda.get_per_process_memory_fraction(device)
    torch.cuda.set_per_process_memory_fraction(
        size / torch.cuda.get_device_properties(device).total_memory, device
    )
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before, device)


def format_bytes(size: float) -> str:
    if size >= 2**30:
        return f"{size / 2**30:,.1f} GiB"
    return f"{size / 2**20:,.1f} MiB"


def ranks_on_this_machine() -> int:
    """Reads the count from torchrun's variable, or from that of DeepSpeed's launcher."""
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)


def _free_in_container(cgroup: Path = Path("/sys/fs/cgroup")) -> list[int]:
    """Returns the container's free bytes, cached files included, or nothing without a limit."""
    try:
        used = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
        return [int((cgroup / "memory.max").read_text()) - int(used["anon"]) - int(used["shmem"])]
    except (OSError, ValueError, KeyError):
        return []


def free_bytes(device: torch.device) -> int:
    """What an arena could take now. On a GPU that includes what torch's allocator holds unused."""
    if device.type != "cuda":
        return min([psutil.virtual_memory().available, *_free_in_container()])
    stats = torch.cuda.memory_stats(device)
    reserved, active, split = (
        stats[f"{kind}_bytes.all.current"] for kind in ("reserved", "active", "inactive_split")
    )
    return torch.cuda.mem_get_info(device)[0] + reserved - active - split


def keep_freed_memory() -> None:
    """Stops glibc from freeing each large CPU tensor, whose page faults would slow every step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)


@contextmanager
def collect_garbage_rarely() -> Iterator[None]:
    """Raises the threshold of Python's youngest generation, unless collection is off.

    Each collection walks through all new lists of tokens, though they cannot be part of a cycle.
    """
    threshold = gc.get_threshold()[0]
    gc.set_threshold(threshold and max(threshold, RARE_GC_THRESHOLD))
    try:
        yield
    finally:
        gc.set_threshold(threshold)


@contextmanager
def freeze_gc() -> Iterator[None]:
    """Stops the collector from walking all modules and data while the GPU and other ranks wait."""
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
