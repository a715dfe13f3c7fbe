"""Builds the C++ kernels in csrc/ for this processor on first use, and calls them with ctypes.

The build needs a C++ compiler, and no Python or torch headers.
"""

import ctypes
import functools
import hashlib
import logging
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

SOURCE_FOLDER = Path(__file__).parent.parent / "csrc"
FLAGS = (
    "-O3",
    "-std=c++17",
    "-march=native",
    "-ffp-contract=fast",
    "-fno-strict-aliasing",
    "-fopenmp",
    "-fPIC",
)

Argument = Tensor | int | float | None


def _find_cache_path(compiler: list[str], sources: list[Path]) -> Path:
    """Names the library after its sources and the compiler's predefined macros.

    The macros give the compiler's version and the instructions that it may use, so different
    machines can share one cache.
    """
    list_macros = [*compiler, "-dM", "-E", "-xc++", os.devnull]
    macros = subprocess.run(list_macros, check=True, capture_output=True).stdout
    digest = hashlib.sha256()
    for macro in sorted(macros.splitlines()):
        digest.update(macro)
    for source in sources:
        digest.update(source.read_bytes())
    cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache_home, "deepspeed_rl", f"{digest.hexdigest()[:16]}.so")


def _build_library() -> Path:
    compiler = [*shlex.split(os.environ.get("CXX", "c++")), *FLAGS]
    sources = sorted(path for path in SOURCE_FOLDER.iterdir() if path.suffix in (".cpp", ".h"))
    cache_path = _find_cache_path(compiler, sources)
    if cache_path.exists():
        return cache_path

    cache_path.parent.mkdir(parents=True, exist_ok=True)
    cpp_files = [str(path) for path in sources if path.suffix == ".cpp"]
    # Several ranks may build at once, so each builds elsewhere and then renames its result.
    with tempfile.TemporaryDirectory(dir=cache_path.parent) as folder:
        output = Path(folder, cache_path.name)
        command = [*compiler, "-shared", *cpp_files, "-o", str(output)]
        subprocess.run(command, check=True, capture_output=True)
        output.replace(cache_path)
    return cache_path


@functools.cache
def load_library() -> ctypes.CDLL | None:
    """Returns the built kernels. If the build fails, it warns once and returns None."""
    try:
        return ctypes.CDLL(str(_build_library()))
    except (OSError, subprocess.CalledProcessError) as error:
        stderr = getattr(error, "stderr", None) or b""
        compiler_output = stderr.decode(errors="replace").strip()
        logger.warning(
            "The C++ kernels could not be built (%s), so the CPU falls back to slower PyTorch "
            "code. Install g++, or set CXX.",
            compiler_output[:300] or error,
        )
        return None


def can_run(tensor: Tensor) -> bool:
    """Returns True if the C++ kernels are available for this tensor's device and dtype."""
    is_supported = tensor.is_cpu and tensor.dtype in (torch.float32, torch.bfloat16)
    return is_supported and load_library() is not None


def can_run_in_fp32(tensor: Tensor) -> bool:
    """Like `can_run`, for the kernels that exist only in fp32."""
    return tensor.dtype == torch.float32 and can_run(tensor)


def _convert_argument(value: Argument) -> ctypes.c_void_p | ctypes.c_double | ctypes.c_int64 | None:
    if isinstance(value, Tensor):
        assert value.is_cpu and value.is_contiguous()
        return ctypes.c_void_p(value.data_ptr())
    if value is None:
        return None
    if isinstance(value, float):
        return ctypes.c_double(value)
    return ctypes.c_int64(value)


def call(name: str, dtype: torch.dtype, *arguments: Argument) -> None:
    """Calls the C function `<name>_<dtype>(*arguments, threads)`. Tensors must be contiguous."""
    dtype_name = str(dtype).removeprefix("torch.")
    function = getattr(load_library(), f"{name}_{dtype_name}")
    threads = ctypes.c_int64(torch.get_num_threads())
    function(*map(_convert_argument, arguments), threads)
