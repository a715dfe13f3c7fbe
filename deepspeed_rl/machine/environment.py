"""Describes the machine, and finds what it lacks. It works even if torch cannot be imported."""

import importlib.metadata
import platform
import re
import sys
import warnings
from types import ModuleType
from typing import NamedTuple

from deepspeed_rl.errors import first_line
from deepspeed_rl.machine import compilers
from deepspeed_rl.machine.driver import (
    CardInfo,
    Driver,
    find_driver,
    find_driver_release,
    format_version,
    is_gpu_hidden,
    parse_version,
)
from deepspeed_rl.machine.torch_builds import USE_THE_CPU, advise_on_torch

REQUIRED = ("torch", "triton", "transformers", "deepspeed")
# The packages of each of setup.py's extras, but for those that only developers need.
EXTRAS = {
    "vllm": ("vllm",),
    "agents": ("aiohttp", "openai"),
    "data": ("datasets", "pyarrow"),
    "images": ("pillow",),
    "math": ("math-verify",),
    "gem": ("gem-llm",),
    "verifiers": ("aiohttp", "verifiers"),
    "openenv": ("openenv",),
    "lora": ("peft",),
    "qlora": ("bitsandbytes", "peft"),
    "ray": ("ray",),
    "tensorboard": ("tensorboard",),
    "wandb": ("wandb",),
}
_INSTALL_GCC = "Install gcc (apt install build-essential), or name a C compiler in CC"


class Problem(NamedTuple):
    """`cause` and `remedy` are sentences without their full stops."""

    cause: str
    remedy: str
    affects: str | None = None  # the features that it concerns, or None if it stops a default run

    @property
    def stops_run(self) -> bool:
        return self.affects is None

    def __str__(self) -> str:
        affected = f" This affects {self.affects}." if self.affects else ""
        return f"{self.cause}.{affected} {self.remedy}."


def describe_environment() -> list[tuple[str, str]]:
    """Returns labelled lines for a bug report."""
    torch = _import_torch()
    driver = find_driver()
    lines = [
        (f"GPU {index}", _describe_card(card))
        for index, card in enumerate(_list_cards(torch, driver))
    ]
    lines = lines or [("GPU", "hidden" if is_gpu_hidden() else "none")]
    lines.append(("driver", _describe_driver(driver)))
    lines.append(("Python", f"{platform.python_version()} on {platform.platform()}"))
    for name in "deepspeed_rl", *REQUIRED:
        version = _find_version(name) or "not installed"
        if name == "torch" and torch:
            version += (
                f", built for CUDA {torch.version.cuda}"
                if torch.version.cuda
                else ", built without CUDA"
            )
        lines.append((name, version))
    lines.append(("gcc", _describe_program(compilers.find_c_compiler())))
    lines.append(("g++", _describe_program(compilers.find_cxx_compiler())))
    lines.append(("Python.h", compilers.find_python_header() or "not found"))
    lines.append(("ninja", _describe_program(compilers.find_ninja())))
    lines.append(("nvcc", _describe_program(compilers.find_nvcc())))
    lines += [(f"extra {extra}", _describe_extra(packages)) for extra, packages in EXTRAS.items()]
    return lines


def find_problems() -> list[Problem]:
    """Returns what stops a default run on this machine, then what only some features need."""
    problems = [
        Problem(f"{name} is not installed", "Run scripts/install")
        for name in _list_missing(REQUIRED)
    ]
    torch = _import_torch()
    if torch is None:
        return problems or [
            Problem(f"torch cannot be imported: {_find_import_error()}", "Install it again")
        ]
    problems += find_card_problems()
    uses_gpu = not is_gpu_hidden() and _has_cuda(torch)
    if uses_gpu:
        problems += find_triton_problems()
        features = "optimizer offload, Lion, Lamb and DeepSpeed's other compiled operations"
    else:
        features = (
            "the speed of decoding on the CPU, rl.compile, and DeepSpeed's compiled operations"
        )
    optional = [problem._replace(affects=features) for problem in find_extension_problems()]
    if uses_gpu:
        features = "Lion, Lamb, Muon, torch_adam: false and quantized ZeRO"
        optional += [
            problem._replace(affects=features) for problem in find_nvcc_problems(torch.version.cuda)
        ]
    causes = {problem.cause for problem in problems}
    return problems + [problem for problem in optional if problem.cause not in causes]


def find_card_problems() -> list[Problem]:
    """Finds an NVIDIA card that torch cannot use, unless the user has hidden it."""
    torch = _import_torch()
    if torch is None or is_gpu_hidden():
        return []
    driver = find_driver()
    cause = (
        _explain_unsupported_card(torch, driver)
        if _has_cuda(torch)
        else _explain_unseen_card(torch, driver)
    )
    if cause is None:
        return []
    if driver and driver.error:
        remedy = "Look at nvidia-smi, and restart the machine if the driver was upgraded"
    else:
        remedy = advise_on_torch(
            Driver(driver.cuda if driver else None, _list_cards(torch, driver))
        )
    return [Problem(cause, f"{remedy}. {USE_THE_CPU}".removesuffix("."))]


def find_triton_problems() -> list[Problem]:
    """Triton compiles a launcher in C for its kernels, and so for Inductor's."""
    compiler = compilers.find_c_compiler()
    header = compilers.find_python_header()
    problems = _find_header_problems()
    if compiler is None:
        problems.append(
            Problem(
                "There is no C compiler, which Triton needs to launch GPU kernels", _INSTALL_GCC
            )
        )
    elif header and (error := compilers.find_compile_error(compiler, header)):
        problems.append(
            Problem(
                f"{compiler} cannot compile Python.h, as Triton needs it to: {error}", _INSTALL_GCC
            )
        )
    return problems


def find_cxx_problems() -> list[Problem]:
    """Inductor needs these on a CPU."""
    problems = _find_header_problems()
    if compilers.find_cxx_compiler() is None:
        problems.append(
            Problem("There is no C++ compiler", "Install g++ (apt install g++), or name one in CXX")
        )
    return problems


def find_extension_problems() -> list[Problem]:
    """Each of DeepSpeed's compiled operations needs these."""
    problems = find_cxx_problems()
    if compilers.find_ninja() is None:
        problems.append(Problem("There is no ninja", "Install it (pip install ninja)"))
    return problems


def find_nvcc_problems(torch_cuda: str | None) -> list[Problem]:
    """DeepSpeed's CUDA operations need an nvcc of the same major version as torch's CUDA."""
    wanted = parse_version(torch_cuda)
    found = compilers.find_nvcc_version()
    toolkit = f"the CUDA toolkit {torch_cuda}" if torch_cuda else "the CUDA toolkit"
    remedy = f"Install {toolkit}, and set CUDA_HOME to its folder"
    if found is None:
        return [Problem("There is no nvcc", remedy)]
    if wanted and found[0] != wanted[0]:
        return [
            Problem(
                f"nvcc is for CUDA {format_version(found)}, and torch for CUDA {torch_cuda}", remedy
            )
        ]
    return []


def _find_header_problems() -> list[Problem]:
    if compilers.find_python_header():
        return []
    package = f"python3.{sys.version_info.minor}-dev"
    return [Problem("Python.h is missing", f"Install Python's headers (apt install {package})")]


def _explain_unseen_card(torch: ModuleType, driver: Driver | None) -> str | None:
    """For a torch that finds no GPU. Returns None if there is indeed none."""
    if driver and driver.error:
        return f"NVIDIA's driver is installed, but does not start (CUDA error {driver.error})"
    if driver is None or not driver.cards:
        return None
    start = f"torch {torch.__version__} cannot use this machine's {driver.cards[0].name}"
    built_for = parse_version(torch.version.cuda)
    if built_for is None:
        return f"{start}, because it is built without CUDA"
    if driver.cuda and driver.cuda[0] < built_for[0]:
        supported = format_version(driver.cuda)
        return (
            f"{start}, because it is built for CUDA {torch.version.cuda}, "
            f"and the driver supports only {supported}"
        )
    return f"{start}: {_find_cuda_error(torch)}"


def _explain_unsupported_card(torch: ModuleType, driver: Driver | None) -> str | None:
    """A build needs machine code of the card's major version, or PTX that is no newer."""
    if not torch.version.cuda:
        return None
    architectures = torch.cuda.get_arch_list()
    codes = [
        (kind, divmod(int(number), 10))
        for kind, number in re.findall(r"(sm|compute)_(\d+)", str(architectures))
    ]
    for card in _list_cards(torch, driver):
        capability = card.capability
        if capability is None or not codes:
            continue
        if not any(
            code <= capability and (kind == "compute" or code[0] == capability[0])
            for kind, code in codes
        ):
            return (
                f"torch {torch.__version__} has no kernels for this machine's {card.name}, "
                "whose capability is "
                f"{format_version(capability)}. It has {', '.join(architectures)}"
            )
    return None


def _import_torch() -> ModuleType | None:
    try:
        return importlib.import_module("torch")
    except Exception:
        return None


def _find_import_error() -> str | None:
    try:
        importlib.import_module("torch")
    except Exception as error:
        return first_line(error)
    return None


def _has_cuda(torch: ModuleType) -> bool:
    with warnings.catch_warnings():
        # Our own message says more than torch's warning of an old driver.
        warnings.simplefilter("ignore")
        return torch.cuda.is_available()


def _find_cuda_error(torch: ModuleType) -> str:
    try:
        torch.cuda.init()
    except Exception as error:
        return first_line(error).rstrip(".")
    return "torch.cuda.is_available() is false"


def _list_cards(torch: ModuleType | None, driver: Driver | None) -> list[CardInfo]:
    """Returns the cards as torch sees them, or else as the driver does."""
    from_driver = driver.cards if driver else []
    if torch is None or not _has_cuda(torch):
        return from_driver
    try:
        found = [
            torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())
        ]
    except Exception:
        return from_driver
    cards = []
    for card in found:
        shared_memory = getattr(card, "shared_memory_per_block_optin", None)
        capability = (card.major, card.minor)
        cards.append(
            CardInfo(
                card.name, capability, card.total_memory, card.multi_processor_count, shared_memory
            )
        )
    return cards


def _describe_card(card: CardInfo) -> str:
    parts = [card.name, f"capability {format_version(card.capability)}"]
    if card.memory:
        parts.append(f"{card.memory / 2**30:.1f} GiB")
    if card.processors:
        parts.append(f"{card.processors} processors")
    if card.shared_memory:
        parts.append(f"{card.shared_memory:,} bytes of shared memory a block")
    return ", ".join(parts)


def _describe_driver(driver: Driver | None) -> str:
    if driver is None:
        return "not found"
    failure = f", and fails with CUDA error {driver.error}" if driver.error else ""
    release = find_driver_release() or "unknown release"
    return f"{release}, supports CUDA {format_version(driver.cuda)}{failure}"


def _describe_program(path: str | None) -> str:
    if path is None:
        return "not found"
    return f"{compilers.read_version(path) or 'does not run'}, {path}"


def _describe_extra(packages: tuple[str, ...]) -> str:
    if _list_missing(packages):
        return "not installed"
    return ", ".join(f"{name} {_find_version(name)}" for name in packages)


def _list_missing(packages: tuple[str, ...]) -> list[str]:
    return [name for name in packages if _find_version(name) is None]


def _find_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
