"""The least time that this device needs for a workload, from its measured bandwidth and FLOP/s."""

import torch
import transformers
from workloads import DEVICE, DTYPE, ON_GPU, Workload, report

from deepspeed_rl.memory.shapes import find_shapes
from deepspeed_rl.speed.floor import (
    compute_decode_seconds,
    count_forward_flops,
    count_training_flops,
    group_replies,
)
from deepspeed_rl.speed.model_cost import ModelCost, count_model_cost
from deepspeed_rl.speed.rates import Rates, measure_bandwidth, measure_flops


def measure_device() -> tuple[float, float]:
    """Bytes read and written a second, and floating-point operations a second."""
    bandwidth = measure_bandwidth(DEVICE, 1 << (30 if ON_GPU else 28), tries=10)
    return bandwidth, measure_flops(DEVICE, DTYPE, 8192 if ON_GPU else 1024, tries=10)


def _count_cost(workload: Workload, dtype: torch.dtype) -> ModelCost:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(workload.shape.config())
    return count_model_cost(find_shapes(model, dtype), dtype.itemsize)


def weight_bytes(workload: Workload, dtype: torch.dtype = DTYPE) -> int:
    cost = _count_cost(workload, dtype)
    return int(cost.dense_bytes + cost.expert_bytes)


def floor(
    workload: Workload, bandwidth: float, flops: float, dtype: torch.dtype = DTYPE
) -> dict[str, float]:
    """Returns seconds. A prompt counts once a group, and only responses go through the head."""
    cost = _count_cost(workload, dtype)
    replies = group_replies(workload.lengths(), workload.samples, workload.prompt_tokens)
    rollout = count_forward_flops(cost, replies.prompts) / flops
    rollout += compute_decode_seconds(cost, replies, Rates(bandwidth, flops))
    update = count_training_flops(cost, replies.sequences) / flops
    return {"step": rollout + update, "rollout": rollout, "update": update}


if __name__ == "__main__":
    report({"rates": measure_device()})
