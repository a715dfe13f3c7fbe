"""Counts launches, waits, bytes and operations by kernel and call site.

It sees torch's operators, Inductor's kernels and Triton's. The bytes are those of the tensors on
the device that each is given or returns, so they know nothing of caches or of repeated reads:

- A tensor that an operator changes in place counts twice, unless it is only written.
- An operator that gathers or scatters counts only as much of its table as it moves. A kernel of
  Inductor's or Triton's counts all of it.
- The KV cache and its block table are left out, since their size is that of the free memory.

A launch from anywhere else, such as DeepSpeed's fused optimizer, is counted without bytes.
products.py counts the operations.
"""

import contextlib
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from counters import COUNTERS, Hook
from products import TRITON_FORMULAS, count_operator
from torch import Tensor
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import JITFunction

# These move bytes without a kernel.
COPIES = {"copy_", "_to_copy", "clone", "zero_", "cat", "_foreach_copy_"}
ONLY_WRITE = {"copy_", "zero_", "fill_", "_foreach_copy_", "_foreach_zero_"}
ONLY_READ_SHAPE = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
GATHERS = {"embedding", "index", "index_select", "gather"}
SCATTERS = {"index_copy_", "index_put_", "index_add_", "scatter_", "scatter_add_"}
CACHE_ARGUMENTS = {"CACHE", "SLOTS"}
CUDA_KERNEL = torch.DispatchKeySet(torch.DispatchKey.CUDA)


def count_bytes(values: Iterable[Any]) -> int:
    total = 0
    for value in values:
        if isinstance(value, list | tuple):
            total += count_bytes(value)
        elif isinstance(value, Tensor) and value.is_cuda:
            # A dimension that is broadcast takes no memory.
            sizes = zip(value.shape, value.stride(), strict=True)
            total += value.element_size() * math.prod(size for size, stride in sizes if stride)
    return total


def count_operator_bytes(name: str, args: Any, kwargs: Any, result: Any) -> int:
    inputs = [*args, *(value for key, value in kwargs.items() if key != "out")]
    if name in GATHERS:
        return count_bytes(inputs[1:]) + 2 * count_bytes([result])
    if name in SCATTERS:
        return 2 * count_bytes(inputs[1:])
    if name in ONLY_WRITE or name in ONLY_READ_SHAPE:
        inputs = inputs[1:]
    written = args[0] if result is None and name.endswith("_") else result
    return count_bytes([*inputs, written])


def find_call_site() -> str:
    """Returns the innermost line of ours or DeepSpeed's, or else the node of the backward pass."""
    frame: Any = sys._getframe()
    while frame:
        path = frame.f_code.co_filename
        for package in "/deepspeed_rl/", "/deepspeed/":
            if package in path and "/benchmarks/" not in path:
                return f"{package[1:]}{path.rpartition(package)[2]}:{frame.f_lineno}"
        # The backward pass runs in a thread of its own, which has none of the caller's frames.
        frame = frame.f_back
    node = torch._C._current_autograd_node()
    return node.name() if node else "elsewhere"


class Tally(TorchDispatchMode):
    """Counts within `counting()`, which makes the host several times slower."""

    def __init__(self) -> None:
        super().__init__()
        self._counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        self._kernel = "other"

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Keeps compiled code in use."""
        return True

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        run_triton = JITFunction.run
        run_inductor = CachingAutotuner.run

        def count_triton(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            name = kernel.fn.__name__
            with self._running(name):
                compiled = run_triton(kernel, *args, **kwargs)
            if not kwargs["warmup"]:
                arguments = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
                self._add_triton(name, arguments, has_products="tt.dot" in compiled.asm["ttir"])
            return compiled

        def count_inductor(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            name = kernel.inductor_meta["kernel_name"]
            with self._running(name):
                result = run_inductor(kernel, *args, **kwargs)
            arguments = dict(zip(kernel.triton_meta["signature"], args, strict=False))
            in_place = [arguments[key] for key in arguments if key.startswith("in_out_ptr")]
            self._add(name, bytes=count_bytes([*args, *in_place]))
            return result

        COUNTERS.on_launch = Hook(lambda: self._add(self._kernel, launches=1))
        COUNTERS.on_wait = Hook(lambda: self._add(self._kernel, waits=1))
        try:
            with (
                patch.object(JITFunction, "run", count_triton),
                patch.object(CachingAutotuner, "run", count_inductor),
                self,
            ):
                yield
        finally:
            COUNTERS.on_launch = Hook()
            COUNTERS.on_wait = Hook()

    def take(self) -> list[dict[str, Any]]:
        """Returns the counts since the last call, in a row for each kernel and call site."""
        rows = [
            {"kernel": kernel, "site": site, **counts}
            for (kernel, site), counts in self._counts.items()
            if kernel != "reading offsets"
        ]
        self._counts.clear()
        return rows

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if operator.is_view or self._kernel == "reading offsets":
            return operator(*args, **kwargs)
        if operator.namespace == "deepspeed_rl" and count_bytes(args):
            # What counts is what a custom operator runs.
            with self:
                return operator.redispatch(CUDA_KERNEL, *args, **kwargs)

        name = operator.overloadpacket.__name__
        launches_before = COUNTERS.launches
        with self._running(name):
            result = operator(*args, **kwargs)
        has_launched = COUNTERS.launches > launches_before
        with self._running("reading offsets"):
            operations = count_operator(operator, args, kwargs, result)
        if has_launched or operations or name in COPIES:
            moved = count_operator_bytes(name, args, kwargs, result)
            if moved:
                is_cublas = operations > 0 and not has_launched
                self._add(name, bytes=moved, operations=operations, cublas_calls=is_cublas)
        return result

    @contextlib.contextmanager
    def _running(self, kernel: str) -> Iterator[None]:
        outer = self._kernel
        self._kernel = kernel
        try:
            yield
        finally:
            self._kernel = outer

    def _add_triton(self, name: str, arguments: dict[str, Any], has_products: bool) -> None:
        tensors = [value for key, value in arguments.items() if key not in CACHE_ARGUMENTS]
        self._add(name, bytes=count_bytes(tensors))
        if name in TRITON_FORMULAS:
            with self._running("reading offsets"):
                operations = TRITON_FORMULAS[name](arguments)
            self._add(name, operations=operations)
        elif has_products:
            self._add(name, without_formula=1)

    def _add(self, kernel: str, **counts: int) -> None:
        self._counts[kernel, find_call_site()].update(counts)
