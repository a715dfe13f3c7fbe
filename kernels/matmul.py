"""Matrix products that use a C++ kernel on the processors where torch's BLAS is slow.

On AMD's processors MKL has slower kernels than on Intel's, and leaves AVX-512 unused. The choice
depends on the processor and the shapes, and never on a timing, so that a run repeats bit for bit.
"""

import functools

import torch
from torch import Tensor

from deepspeed_rl.kernels import native
from deepspeed_rl.kernels.selection import active_paths

# A product with a shorter side than this would leave most of the kernel's tiles empty.
MIN_SIZE = 48


@functools.cache
def is_blas_slow() -> bool:
    """True if the C++ kernel multiplies large fp32 matrices faster than torch does."""
    library = native.load_library()
    if library is None or not torch.backends.mkl.is_available():
        return False
    return bool(library.is_faster_than_mkl())


def prefers_native(a: Tensor, b: Tensor) -> bool:
    """True if `a @ b` should run in C++. Both are matrices."""
    if not (a.is_cpu and b.is_cpu and a.dtype == b.dtype == torch.float32):
        return False
    if a.shape[1] != b.shape[0] or min(*a.shape, b.shape[1]) < MIN_SIZE:
        return False
    return active_paths().cpu_linear and not torch.is_autocast_enabled("cpu") and is_blas_slow()


def _get_storage_order(matrix: Tensor) -> tuple[Tensor, bool]:
    """Returns the matrix or its transpose as a contiguous tensor, and True for the transpose."""
    if not matrix.is_contiguous() and matrix.T.is_contiguous():
        return matrix.T, True
    return matrix.contiguous(), False


def matmul_native(a: Tensor, b: Tensor, out: Tensor, accumulates: bool = False) -> Tensor:
    """Writes or adds `a @ b` to `out`, which is contiguous, and returns it."""
    rows, depth = a.shape
    columns = b.shape[1]
    a, a_is_transposed = _get_storage_order(a)
    b, b_is_transposed = _get_storage_order(b)
    flags = (a_is_transposed, b_is_transposed, accumulates)
    native.call("matmul", a.dtype, a, b, out, rows, columns, depth, *flags)
    return out


def add_matmul(total: Tensor, a: Tensor, b: Tensor) -> None:
    """Adds `a @ b` to `total` in place, without a gradient."""
    if total.is_contiguous() and total.dtype == a.dtype and prefers_native(a, b):
        matmul_native(a, b, total, accumulates=True)
    else:
        total.addmm_(a, b)


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    """Computes `a @ b` for two matrices, without a gradient."""
    if prefers_native(a, b):
        return matmul_native(a, b, a.new_empty(len(a), b.shape[1]))
    return a @ b


def _matmul_fake(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[1])


torch.library.define("deepspeed_rl::matmul", "(Tensor a, Tensor b) -> Tensor")
torch.library.impl("deepspeed_rl::matmul", "cpu", _matmul)
torch.library.register_fake("deepspeed_rl::matmul", _matmul_fake)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Computes `a @ b` for two matrices on any device, without a gradient."""
    if a.is_cpu:
        return torch.ops.deepspeed_rl.matmul.default(a, b)
    return a @ b
