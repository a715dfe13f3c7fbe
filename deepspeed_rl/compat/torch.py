"""The private names that we use of torch."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

# `nn.Module.compile` sets this attribute, and the module then calls it in place of `forward`.
COMPILED_CALL_ATTRIBUTE = "_compiled_call_impl"

# torch's own `F.linear`, which stays available after a library has replaced the public name.
builtin_linear = torch._C._nn.linear


def get_parameter_table(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """Returns the dict in which a module keeps its direct parameters.

    ZeRO-3 replaces the dict with a subclass that gathers a parameter when it is looked up by
    name. To avoid that, use the methods of `dict` itself, as in `dict.items(table)`.
    """
    return module._parameters


def set_parameter_table(module: nn.Module, table: dict[str, nn.Parameter | None]) -> None:
    module._parameters = table


def get_buffer_table(module: nn.Module) -> dict[str, Tensor | None]:
    """Returns the dict in which a module keeps its direct buffers."""
    return module._buffers


def get_non_persistent_buffer_names(module: nn.Module) -> set[str]:
    """Returns the set in which a module names the buffers that `state_dict` leaves out."""
    return module._non_persistent_buffers_set


def get_submodule_table(module: nn.Module) -> dict[str, nn.Module | None]:
    """Returns the dict of a module's children. Unlike `named_children`, it has every name."""
    return module._modules


def get_gradient_hook_tables(parameter: Tensor) -> list[dict[int, Any]]:
    """Returns the non-empty dicts that hold a parameter's gradient hooks, by their handles' ids."""
    tables = [parameter._backward_hooks, parameter._post_accumulate_grad_hooks]
    return [table for table in tables if table]


def get_tensor_version(tensor: Tensor) -> int:
    """Returns the counter that every in-place operation on the tensor raises."""
    return tensor._version


def foreach_add(tensors: list[Tensor], others: list[Tensor]) -> None:
    """Adds in place. On a GPU, tensors of one dtype share their launches."""
    torch._foreach_add_(tensors, others)


def foreach_copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    """On a GPU, the copies share their launches, even if they change the dtype."""
    torch._foreach_copy_(targets, sources)


@contextmanager
def disable_cudnn() -> Iterator[None]:
    """Turns cuDNN off. The public `cudnn.flags` would also set TF32's switches."""
    was_enabled = torch.backends.cudnn.enabled
    torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(was_enabled)


def cpu_has_bf16_matmul() -> bool:
    """Returns True if oneDNN multiplies bfloat16 matrices natively on this processor."""
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def flash_attention_forward(*args: object, **kwargs: object) -> tuple[Tensor, ...]:
    """Calls the FlashAttention-2 that is built into torch, on packed sequences."""
    return torch.ops.aten._flash_attention_forward.default(*args, **kwargs)


def flash_attention_backward(*args: object, **kwargs: object) -> tuple[Tensor, Tensor, Tensor]:
    return torch.ops.aten._flash_attention_backward.default(*args, **kwargs)


# The functions below import the compiler when they are called, because that takes seconds.


def is_dynamo_disabled() -> bool:
    """Returns True if the program has turned `torch.compile` off through Dynamo's config."""
    from torch._dynamo import config

    return config.disable


def patch_recompile_limit(limit: int) -> AbstractContextManager[None]:
    """Returns a reusable context in which Dynamo compiles a function up to `limit` times."""
    from torch._dynamo import config

    return config.patch(recompile_limit=limit)


def patch_duck_shapes_off() -> AbstractContextManager[None]:
    """Returns a reusable context in which Dynamo does not assume that equal sizes stay equal."""
    from torch.fx.experimental import _config

    return _config.patch(use_duck_shape=False)  # type: ignore[attr-defined]


def inductor_has_option(name: str) -> bool:
    """Returns True if `torch.compile` knows an option, such as "triton.mix_order_reduction"."""
    from torch._inductor import list_options

    return name in list_options()
