"""The least time that this device needs for a workload, from its copy bandwidth and matrix rate as measured now."""

from collections.abc import Callable

import torch
from workloads import DEVICE, DTYPE, ON_GPU, Workload, now, report


def _best_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(10):
        start = now()
        for _ in range(5):
            work()
        times.append((now() - start) / 5)
    return min(times)


def measure_device() -> tuple[float, float]:
    """Bytes read and written a second, and floating-point operations a second."""
    source, target = torch.ones(2, 1 << (30 if ON_GPU else 28), dtype=torch.uint8, device=DEVICE)
    size = 8192 if ON_GPU else 1024
    a, b, out = torch.randn(3, size, size, dtype=DTYPE, device=DEVICE)
    bandwidth = 2 * len(source) / _best_seconds(lambda: target.copy_(source))
    return bandwidth, 2 * size**3 / _best_seconds(lambda: torch.mm(a, b, out=out))


def _weights(workload: Workload) -> tuple[int, int]:
    """Of the layers, and of the head."""
    _, width, inner, layers, heads, kv_heads, vocab, _ = workload.shape
    return layers * width * (2 * width + 2 * width // heads * kv_heads + 3 * inner), vocab * width


def weight_bytes(workload: Workload) -> int:
    return sum(_weights(workload)) * DTYPE.itemsize


def floor(workload: Workload, bandwidth: float, flops: float) -> dict[str, float]:
    """Seconds. A prompt counts once for all its samples, and only responses go through the head."""
    shape, prompt, (trunk, head) = workload.shape, workload.prompt_tokens, _weights(workload)
    width, layers = shape.hidden_size, shape.num_hidden_layers
    kv_width = width // shape.num_attention_heads * shape.num_key_value_heads
    lengths = torch.tensor(workload.lengths(), dtype=torch.float64).view(workload.prompts, workload.samples)

    # A forward pass does 2 operations a weight a token, and 4 for each unit of width that a token attends to.
    prefill = workload.prompts * (2 * trunk * prompt + 4 * layers * width * prompt**2 / 2)
    responses = (2 * (trunk + head) * lengths + 4 * layers * width * lengths * (prompt + lengths / 2)).sum()
    decode = 0.0
    for done in range(int(lengths.max())):
        running = lengths > done
        cached_tokens = int(running.any(1).sum()) * prompt + int(running.sum()) * done
        read = (trunk + head + 2 * layers * kv_width * cached_tokens) * DTYPE.itemsize
        decode += max(read / bandwidth, 2 * (trunk + head) * int(running.sum()) / flops)
    rollout, update = prefill / flops + decode, 3 * (prefill + float(responses)) / flops
    return {"step": rollout + update, "rollout": rollout, "update": update}


if __name__ == "__main__":
    report({"rates": measure_device()})
