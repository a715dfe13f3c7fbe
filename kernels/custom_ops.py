"""Defines operations that torch.compile calls without tracing them."""

from collections.abc import Callable, Iterable
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")


def define_op(
    name: str, function: Callable[P, T], fake: Callable[..., T], mutates_args: Iterable[str] = ()
) -> Callable[P, T]:
    """Returns `function` as an operation without a backward pass. `fake` gives its results' shapes.

    This avoids `custom_op`, whose wrappers cost the host as much as the launches do.
    """
    full_name = f"deepspeed_rl::{name}"
    schema = torch.library.infer_schema(function, mutates_args=mutates_args)
    torch.library.define(full_name, schema, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.impl(full_name, "default", function)
    torch.library.register_fake(full_name, fake)
    return getattr(torch.ops.deepspeed_rl, name).default
