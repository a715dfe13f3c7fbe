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


def scan(*arguments, **keywords):
    from deepspeed_rl.kernels.delta_chunks import scan_torch

    return scan_torch(*arguments, **keywords)


def scan_backward(grad, qkv, g, beta, *arguments):
    return _differentiate(scan, grad, (qkv, g, beta), *arguments)


def convolve_backward(grad, x, weight, bias, segments):
    from deepspeed_rl.kernels.delta_conv import convolve_torch

    if bias is None:
        bias = weight.new_zeros(len(weight))
    tensors = (x, weight.float(), bias.float())
    x_grad, weight_grad, bias_grad = _differentiate(convolve_torch, grad, tensors, segments)
    return x_grad, torch.cat((weight_grad.T, bias_grad[None]))


REFERENCES = {
    "scan_triton": scan,
    "scan_backward_triton": scan_backward,
    "convolve_backward_triton": convolve_backward,
}
