"""How fast a device reads memory and multiplies matrices: as published, or as measured."""

import functools
import math
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

import torch

from deepspeed_rl.kernels import matmul
from deepspeed_rl.machine.cards import CardSpec, identify_card
from deepspeed_rl.memory.usage import free_bytes

# Measuring takes longer than a step of a smaller model, whose time is the host's in any case.
FEWEST_WEIGHTS_TO_MEASURE = 10_000_000
TOO_SMALL_TO_MEASURE = (
    "this device has no published rates, and they are measured only for a model of "
    f"{FEWEST_WEIGHTS_TO_MEASURE:,} weights or more"
)
# A copy must be larger than the device's caches.
COPY_BYTES = {"cuda": 1 << 28, "cpu": 1 << 27}
MATRIX_SIZES = {"cuda": (1024, 2048, 4096), "cpu": (128, 256, 512, 1024, 2048)}
# A product that takes so long shows the rate. Some CPUs would need minutes for the largest in bf16.
LONG_ENOUGH_SECONDS = 0.01


class Rates(NamedTuple):
    """What one rank's device does in a second."""

    bandwidth: float  # Bytes read and written.
    flops: float
    link: float | None = None  # Bytes received from other ranks, if that is known.
    origin: str = "measured here"

    def __str__(self) -> str:
        flops = f"{self.flops / 1e9:,.0f} GFLOP/s"
        if self.flops >= 1e12:
            flops = f"{self.flops / 1e12:,.4g} TFLOP/s"
        return f"{self.bandwidth / 1e9:,.0f} GB/s and {flops}, {self.origin}"


def get_published_rates(card: CardSpec, dtype: torch.dtype) -> Rates:
    has_tensor_cores = dtype == torch.float16 or (dtype == torch.bfloat16 and card.has_bf16)
    tflops = card.tflops_16 if has_tensor_cores else card.tflops_32
    return Rates(
        bandwidth=1e9 * card.memory_gb_per_s,
        flops=1e12 * tflops,
        link=1e9 * card.link_gb_per_s,
        origin=f"as published for the {card.name}",
    )


def find_rates(device: torch.device, dtype: torch.dtype, num_weights: int) -> Rates | None:
    """Returns the rates of a device of this machine, or None if they are not worth measuring."""
    if device.type == "cuda":
        card = identify_card(torch.cuda.get_device_properties(device).name)
        uses_tf32 = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
        if card and not uses_tf32:
            return get_published_rates(card, dtype)
    if num_weights < FEWEST_WEIGHTS_TO_MEASURE:
        return None
    return measure_rates(device, dtype)


@functools.cache
def measure_rates(device: torch.device, dtype: torch.dtype) -> Rates:
    """Takes up to about a second, and draws no random numbers."""
    flops = 0.0
    for size in MATRIX_SIZES[device.type]:
        flops = max(flops, measure_flops(device, dtype, size, tries=2))
        if 2 * size**3 / flops > LONG_ENOUGH_SECONDS:
            break
    # This comes last, or cuBLAS would put its lasting workspace into the copy's block, and pin it.
    copy_bytes = min(COPY_BYTES[device.type], free_bytes(device) // 8)
    bandwidth = measure_bandwidth(device, copy_bytes, tries=2)
    if device.type == "cuda":
        # The weights would otherwise be placed inside these large blocks, and pin them.
        torch.cuda.empty_cache()
    return Rates(bandwidth, flops)


def measure_bandwidth(device: torch.device, num_bytes: int, tries: int) -> float:
    source, target = torch.ones(2, num_bytes, dtype=torch.uint8, device=device)
    return 2 * num_bytes / _time_best(lambda: target.copy_(source), device, tries)


def measure_flops(device: torch.device, dtype: torch.dtype, size: int, tries: int) -> float:
    # Constant matrices would flatter a GPU, which then draws less power and clocks higher.
    values = torch.arange(size * size, dtype=torch.float32, device=device).sin_()
    a, b, out = values.to(dtype).view(size, size).repeat(3, 1, 1)
    seconds = _time_best(lambda: torch.mm(a, b, out=out), device, tries)
    if matmul.prefers_native(a, b):
        # By torch's rate alone, a step could take less than its floor.
        seconds = min(seconds, _time_best(lambda: matmul.matmul_native(a, b, out), device, tries))
    return 2 * size**3 / seconds


def _time_best(work: Callable[[], object], device: torch.device, tries: int) -> float:
    """Returns the seconds of one call, in the best of several tries of five calls each."""

    def read_clock() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return perf_counter()

    best = math.inf
    for _ in range(tries):
        start = read_clock()
        for _ in range(5):
            work()
        best = min(best, (read_clock() - start) / 5)
    return best
