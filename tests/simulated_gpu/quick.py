"""Quick mode: each launcher `x_triton` runs its reference `x_torch` instead, still as a kernel.

Interpreting the real kernels takes nine tenths of a run. `is_on` is read at each launch.
"""

import functools
import inspect
import os

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from . import delta, varlen
from .device import view_on_host
from .graphs import launch
from .launches import check_pointers

ALWAYS_REAL = ("last_number", "text_match", "token_match")  # the rewards' kernels

is_on = os.environ.get("SIMULATED_KERNELS", "quick") != "real"


def add_switches(module):
    """Wraps the launchers that a module of deepspeed_rl.kernels defines."""
    if module.__name__.rpartition(".")[2] in ALWAYS_REAL:
        return
    if module.__name__.endswith(".varlen_attention"):
        module.varlen_forward = _add_switch(module.varlen_forward, varlen.varlen_forward)
        module.varlen_backward = _add_switch(module.varlen_backward, varlen.varlen_backward)
    for name, launcher in list(vars(module).items()):
        if (
            not name.endswith("_triton")
            or not inspect.isfunction(launcher)
            or launcher.__module__ != module.__name__
        ):
            continue
        reference = getattr(module, name.removesuffix("_triton") + "_torch", None)
        reference = reference or delta.REFERENCES.get(name)
        if reference is not None:
            setattr(module, name, _add_switch(launcher, reference))


def _add_switch(launcher, reference):
    @functools.wraps(launcher)
    def switch(*args, **kwargs):
        if not is_on:
            return launcher(*args, **kwargs)
        check_pointers(launcher.__name__, (args, kwargs))
        return run_as_kernel(reference, *args, **kwargs)

    return switch


def run_as_kernel(function, *args, **kwargs):
    """Runs a function of CPU tensors on device memory, as a kernel that a graph can capture."""
    host_args, host_kwargs = view_on_host((args, kwargs))
    host_outputs = []

    def kernel():
        results = function(*host_args, **host_kwargs)
        if host_outputs:  # at a replay
            for output, result in zip(host_outputs, _list_tensors(results), strict=True):
                output.copy_(result)
        return results

    # A function that works in place returns its argument.
    arguments = dict(
        zip(
            map(id, _list_tensors((host_args, host_kwargs))),
            _list_tensors((args, kwargs)),
            strict=True,
        )
    )

    def move_to_device(result):
        output = arguments.get(id(result))
        if output is None:
            output = torch.empty(result.shape, dtype=result.dtype, device="cuda")
        with torch._C._DisableTorchDispatch():
            host_outputs.append(view_on_host(output).copy_(result))
        return output

    return tree_map_only(torch.Tensor, move_to_device, launch(kernel))


def _list_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
