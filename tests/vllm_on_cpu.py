"""Lets the vLLM of PyPI, which is built for CUDA, run on a CPU. Importing this module does it.

The engine, the scheduler, the prefix cache, the models, the weight loader and the GPU's model
runner are vLLM's own. Its Triton kernels, which include the sampler, run in Triton's interpreter.
Plain PyTorch stands in for its C++ attention and experts, and NaN for the memory that it frees
when it sleeps.
"""

import functools
import os

os.environ |= {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
}

import torch
import vllm
from vllm import _custom_ops
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.models import registry
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.cpu_worker import CPUWorker

KV_CACHE_BYTES = 1 << 20


def write_cache(key, value, key_cache, value_cache, slots, *_, **__):
    """The caches have the shape [blocks, heads, block size, head size]."""
    block_size = key_cache.shape[2]
    (tokens,) = (slots >= 0).nonzero(as_tuple=True)
    blocks, offsets = slots[tokens] // block_size, slots[tokens] % block_size
    key_cache[blocks, :, offsets] = key[tokens]
    value_cache[blocks, :, offsets] = value[tokens]


def attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **rest):
    assert not rest["softcap"] and rest["s_aux"] is None
    starts = query_start_loc.tolist()
    for row, length in enumerate(seq_lens.tolist()):
        tokens = slice(starts[row], starts[row + 1])
        blocks = block_table[row, : -(-length // key_cache.shape[2])]
        key = key_cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length]
        value = value_cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length]
        count = tokens.stop - tokens.start
        mask = torch.ones(count, length, dtype=torch.bool).tril(length - count)
        if rest["sliding_window"] > 0:
            mask = mask.triu(length - count - rest["sliding_window"] + 1)
        output[tokens] = torch.nn.functional.scaled_dot_product_attention(
            query[tokens].transpose(0, 1), key, value, mask, scale=rest["scale"], enable_gqa=True
        ).transpose(0, 1)


def run_experts(output, hidden, gate_up, down, gate_up_bias, down_bias, weights, experts, name, *_):
    assert gate_up_bias is None and down_bias is None and name == "silu"
    gate, up = torch.einsum("tkih,th->tki", gate_up[experts], hidden).chunk(2, -1)
    inner = torch.nn.functional.silu(gate) * up * weights[..., None].to(up.dtype)
    output.copy_(torch.einsum("tkhi,tki->th", down[experts], inner))


def use_plain_linear(layer, remove_weight):
    layer.cpu_linear = torch.nn.functional.linear


class Worker(CPUWorker):
    """Sleeps as the GPU's worker does."""

    sleep = gpu_worker.Worker.sleep
    wake_up = gpu_worker.Worker.wake_up

    @property
    def sleep_mode_backend(self):
        return self

    def suspend(self, level):
        model = self.model_runner.model
        weights = [*model.parameters(), *model.buffers()] if level == 2 else []
        for tensor in [*weights, *self.model_runner.kv_caches]:
            if tensor.is_floating_point():
                tensor.data.fill_(torch.nan)

    def resume(self, tags):
        pass


def configure(config):
    """Unlike the CPU's own settings, these keep the GPU's asynchronous scheduling."""
    config.parallel_config.worker_cls = f"{__name__}.Worker"
    config.cache_config.block_size = 32


CpuPlatform.check_and_update_config = staticmethod(configure)
CpuPlatform.is_sleep_mode_available = lambda _: True
torch.ops._C.init_cpu_memory_env = lambda nodes: None
# vLLM asserts that sleeping frees memory, which other processes could take meanwhile.
torch.accelerator.get_memory_info = lambda *_: (1 << 30, 1 << 30)
_custom_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
_custom_ops.cpu_attn_reshape_and_cache = write_cache
_custom_ops.cpu_attention_with_kv_cache = attend
cpu_moe.cpu_prepack_moe_weight = lambda weight, isa: weight
cpu_moe.cpu_fused_moe = run_experts
layer_utils.dispatch_cpu_unquantized_gemm = use_plain_linear
# The interpreter cannot run the kernel of top-k and top-p, so vLLM's PyTorch version runs.
topk_topp_sampler.HAS_TRITON = False
# A subprocess would import all of vLLM again to inspect a model's class.
registry._run_in_subprocess = lambda function: function()
vllm.LLM.__init__ = functools.partialmethod(
    vllm.LLM.__init__,
    enforce_eager=True,
    kv_cache_memory_bytes=KV_CACHE_BYTES,
    compilation_config={"custom_ops": ["none"]},
)
