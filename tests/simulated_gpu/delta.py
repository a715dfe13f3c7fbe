"""References for the launchers of the gated delta rule, whose gradients come from autograd."""

from concurrent.futures import ThreadPoolExecutor

import torch


def _differentiate(function, grad, tensors, *arguments):
    def run():
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        return torch.autograd.grad(function(*leaves, *arguments), leaves, grad)

    # A custom op turns autograd off for its own thread.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


def scan(*arguments):
    from deepspeed_rl.kernels.delta_chunks import scan_torch

    return scan_torch(*arguments)


def scan_backward(grad, qkv, g, beta, *arguments):
    return _differentiate(scan, grad, (qkv, g, beta), *arguments)


def convolve_backward(grad, x, weight, segments):
    from deepspeed_rl.kernels.delta_conv import convolve_torch

    return _differentiate(convolve_torch, grad, (x, weight), segments)


REFERENCES = {
    "scan_triton": scan,
    "scan_backward_triton": scan_backward,
    "convolve_backward_triton": convolve_backward,
}
