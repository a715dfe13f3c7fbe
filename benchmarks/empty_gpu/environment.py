"""Installs torch's CUDA build, and compiles and loads the stand-ins for CUDA's libraries."""

import hashlib
import os
import re
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from cards import describe_card

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
CACHE = Path(os.environ.get("EMPTY_GPU_CACHE") or Path(tempfile.gettempdir(), "empty-gpu"))
PACKAGES = CACHE / "cu"
CUDA = PACKAGES / "nvidia/cu13"
REPLACED_LIBRARIES = [
    CUDA / "lib/libcudart.so.13",
    CUDA / "lib/libcublas.so.13",
    CUDA / "lib/libcublasLt.so.13",
    PACKAGES / "nvidia/nccl/lib/libnccl.so.2",
]


def install_torch() -> None:
    """Installs the CUDA build of this environment's version of torch, which takes 4.5 GB."""
    wanted = version("torch").split("+")[0]
    if (PACKAGES / f"torch-{wanted}.dist-info").exists():
        return
    if PACKAGES.exists():
        raise SystemExit(f"{PACKAGES} does not hold torch {wanted}. Remove that folder.")
    print(f"Installing torch's CUDA build into {PACKAGES}", file=sys.stderr)
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--target", PACKAGES, f"torch==={wanted}"],
        check=True,
    )


def list_functions(*arguments: str | Path) -> set[str]:
    listing = subprocess.check_output(["nm", "--defined-only", *arguments], text=True)
    return set(re.findall(r" [TW] (\w+)", listing))


def list_missing_functions(written: set[str]) -> list[str]:
    """Returns the functions of CUDA's libraries that csrc/ has in none of their versions."""
    exported = list_functions("--dynamic", *REPLACED_LIBRARIES)
    needed = {name for name in exported if name.startswith(("__cuda", "cuda", "cublas", "nccl"))}
    for line in (CUDA / "include/cuda.h").read_text().splitlines():
        if "CUDAAPI cu" in line or "#define cu" in line:
            needed.update(re.findall(r"\bcu[A-Z]\w+", line))
    covered = set(written)
    for name in written:
        if match := re.fullmatch(r"(\w+)_v\d", name):
            covered.update(match[1] + suffix for suffix in ("", "_v2", "_v3", "_v4"))
    return sorted(needed - covered)


def build_library() -> Path:
    """Returns the folder of a libcuda.so that holds csrc/. Its other functions do nothing."""
    sources = sorted((HERE / "csrc").iterdir())
    digest = hashlib.sha1(b"".join(path.read_bytes() for path in sources)).hexdigest()
    folder = CACHE / f"lib-{digest[:12]}"
    if (folder / "libcuda.so").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    includes = [f"-isystem{CUDA}/include", f"-isystem{PACKAGES}/triton/backends/nvidia/include"]
    units = [path for path in sources if path.suffix == ".cpp"]
    subprocess.run(
        ["g++", "-std=c++17", "-O1", "-Wall", "-fPIC", "-c", *includes, *units],
        cwd=folder,
        check=True,
    )
    objects = [folder / f"{path.stem}.o" for path in units]
    missing = list_missing_functions(list_functions(*objects))
    (folder / "others.c").write_text(
        "".join(f"int {name}(void) {{ return 0; }}\n" for name in missing)
    )
    subprocess.run(["gcc", "-fPIC", "-c", "others.c"], cwd=folder, check=True)
    link = [
        "g++",
        "-shared",
        "-o",
        "libcuda.so.1",
        "-Wl,-soname,libcuda.so.1",
        *objects,
        "others.o",
        "-ldl",
    ]
    subprocess.run(link, cwd=folder, check=True)
    (folder / "libcuda.so").symlink_to("libcuda.so.1")
    return folder


def make_environment(card: str, root: Path = ROOT) -> dict[str, str]:
    """Returns the environment of a Python process that finds this card, and the code in `root`."""
    install_torch()
    library = build_library()
    environment = dict(os.environ) | describe_card(card)
    environment |= {
        # Inductor folds constants on the device, where they read as 0. Such kernels must never
        # reach a cache that a real GPU uses.
        "TORCHINDUCTOR_CACHE_DIR": str(CACHE / "inductor"),
        "TRITON_CACHE_DIR": str(CACHE / "triton"),
        "PYTHONPATH": os.pathsep.join(map(str, [HERE, root / "benchmarks", root, PACKAGES])),
        "PYTHONPYCACHEPREFIX": str(CACHE / "pyc"),
        "PYTHONFAULTHANDLER": "1",
        "LD_PRELOAD": str(library / "libcuda.so.1"),
        "LD_LIBRARY_PATH": str(library),
        "TRITON_LIBCUDA_PATH": str(library),
        "TORCH_EXTENSIONS_DIR": str(CACHE / "extensions"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "OMP_NUM_THREADS": "1",
        "NCCL_SOCKET_IFNAME": "lo",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    for name in "PYTHONDONTWRITEBYTECODE", "TRITON_INTERPRET", "CUDA_VISIBLE_DEVICES":
        environment.pop(name, None)
    return environment
