"""Router replay: training uses the experts that the sampler chose, weighted by its own scores.

A token's routed experts are those that it was sent to, router after router. Architectures differ in
what comes before and after a router's top-k, so only that one call is replaced.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from deepspeed_rl.kernels.padding import upload
from deepspeed_rl.model.forward_context import (
    LayerState,
    PatchedModule,
    replace_forward,
    set_layer_state,
)
from deepspeed_rl.model.layouts import TOKEN_BITS, Ints
from deepspeed_rl.model.spec import Router

# The statistics of this many routers are computed at once. More would take more memory.
STACKED_ROUTERS = 8
_TOP_K_FUNCTIONS = (torch.topk, Tensor.topk)
# A router turns its logits into scores with one of these.
_SCORE_FUNCTIONS = (
    torch.softmax,
    Tensor.softmax,
    nn.functional.softmax,
    torch.sigmoid,
    Tensor.sigmoid,
    nn.functional.sigmoid,
)


@dataclass(eq=False)
class RouterState(LayerState):
    """The state of a router."""

    top_k_call: int  # See `Router`.
    # [tokens, top_k]: the experts to use, with -1 where the router chooses for itself.
    replayed_experts: Tensor | None = None
    # If this is set, a pass with replay leaves the next two for `compute_router_statistics`.
    keeps_statistics: bool = True
    preferred_experts: Tensor | None = None
    logits: Tensor | None = None


def patch_router(module: nn.Module, router: Router) -> None:
    set_layer_state(module, RouterState(router.top_k_call))
    replace_forward(module, _forward_router)


def _forward_router(module: PatchedModule[RouterState], *args: Any, **kwargs: Any) -> Any:
    state = module.layer_state
    if state.replayed_experts is None:
        return type(module).forward(module, *args, **kwargs)
    mode = _ReplayMode(state.top_k_call, state.replayed_experts)
    with mode:
        result = type(module).forward(module, *args, **kwargs)
    if state.keeps_statistics:
        state.preferred_experts = mode.preferred_experts
        state.logits = mode.logits
    return result


class _TopK(NamedTuple):
    values: Tensor
    indices: Tensor


class _ReplayMode(TorchFunctionMode):
    """Makes one top-k call return the replayed experts, and records what it would have returned."""

    def __init__(self, top_k_call: int, replayed_experts: Tensor) -> None:
        super().__init__()
        self.calls_to_skip = top_k_call
        self.replayed_experts = replayed_experts
        self.preferred_experts: Tensor | None = None
        self.logits: Tensor | None = None
        self.masked_scores: Tensor | None = None
        self.unmasked_scores: Tensor | None = None

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in _SCORE_FUNCTIONS and self.logits is None:
            self.logits = args[0]
        elif function is Tensor.masked_fill:
            # A router with groups of experts may have masked out the group of a replayed expert.
            self.masked_scores = result
            self.unmasked_scores = args[0]
        elif function in _TOP_K_FUNCTIONS:
            self.calls_to_skip -= 1
            if self.calls_to_skip == -1:
                return self._replace_top_k(args[0], result[1])
        return result

    def _replace_top_k(self, scores: Tensor, preferred_experts: Tensor) -> _TopK:
        if self.unmasked_scores is not None and scores is self.masked_scores:
            scores = self.unmasked_scores
        self.preferred_experts = preferred_experts
        if self.logits is None:
            self.logits = scores
        replayed = self.replayed_experts.view(preferred_experts.shape)
        experts = torch.where(replayed < 0, preferred_experts, replayed)
        return _TopK(scores.gather(-1, experts), experts)


def get_routed_experts_dtype(routers: Sequence[Router]) -> type[np.uint8] | type[np.int16]:
    """Returns the dtype in which experts' indices are stored."""
    if max(router.num_experts for router in routers) <= 256:
        return np.uint8
    return np.int16


def decode_routed_experts(
    data: bytes, num_tokens: int, routers: Sequence[Router]
) -> np.ndarray | None:
    """Returns the recorded experts as [tokens, choices].

    Returns None if none were recorded, or if a workflow has since changed the number of tokens.
    """
    if not routers:
        return None
    num_choices = sum(router.top_k for router in routers)
    dtype = np.dtype(get_routed_experts_dtype(routers))
    if len(data) != num_tokens * num_choices * dtype.itemsize:
        return None
    return np.frombuffer(data, dtype).reshape(num_tokens, num_choices)


def add_routing_hashes(token_ids: Ints, routed_experts: np.ndarray) -> Ints:
    """Puts a hash of each token's experts in its high bits.

    Sequences then share a prefix only as far as it was routed identically.
    """
    raw_bytes = routed_experts.view(np.uint8)
    padding = -raw_bytes.shape[1] % 8
    words = np.pad(raw_bytes, ((0, 0), (0, padding))).view(np.uint64)
    generator = np.random.default_rng(0)
    odd_factors = generator.integers(2**63, size=(2, words.shape[1]), dtype=np.uint64)
    odd_factors |= np.uint64(1)
    mixed = words * odd_factors[0]
    mixed ^= mixed >> np.uint64(32)
    # The extra bit keeps the result positive.
    hashes = (mixed @ odd_factors[1]) >> np.uint64(TOKEN_BITS + 1)
    return token_ids | (hashes.astype(np.int64) << TOKEN_BITS)


def pack_routed_experts(
    routed_experts: Sequence[np.ndarray | None], token_indices: Sequence[Ints], tokens: Tensor
) -> Tensor | None:
    """Lays out the experts of several sequences like their packed tokens.

    Args:
        routed_experts: For each sequence, [length, choices], or None if it has none recorded.
        token_indices: For each sequence, the indices of its tokens in the pass.
        tokens: The packed tokens.

    Returns:
        [tokens, choices], with -1 where nothing was recorded. None if nothing at all was.
    """
    table = None
    for experts, indices in zip(routed_experts, token_indices, strict=True):
        if experts is None:
            continue
        if table is None:
            table = np.full((len(tokens), experts.shape[1]), -1, np.int16)
        table[indices] = experts
    if table is None:
        return None
    return upload(table, tokens.device, torch.int16)


def _get_router_states(model: PreTrainedModel, routers: Sequence[Router]) -> list[RouterState]:
    return [model.get_submodule(router.name).layer_state for router in routers]


def set_replayed_experts(
    model: PreTrainedModel,
    routers: Sequence[Router],
    routed_experts: Tensor | None,
    keeps_statistics: bool = True,
) -> None:
    """Sets the experts of the next pass, from `pack_routed_experts`. None turns replay off."""
    states = _get_router_states(model, routers)
    if routed_experts is None:
        for state in states:
            state.replayed_experts = None
        return
    parts = routed_experts.split([router.top_k for router in routers], 1)
    for state, part in zip(states, parts, strict=True):
        state.replayed_experts = part.long().contiguous()
        state.keeps_statistics = keeps_statistics


def _take_routing(state: RouterState, router: Router) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the replayed experts, the preferred ones and the logits, each with a row a token."""
    replayed = state.replayed_experts
    preferred = state.preferred_experts
    logits = state.logits
    assert replayed is not None and preferred is not None and logits is not None
    # The state must not keep the autograd graph alive.
    state.preferred_experts = None
    state.logits = None
    return replayed, preferred.view(-1, router.top_k), logits.reshape(-1, router.num_experts)


def compute_router_statistics(
    model: PreTrainedModel, routers: Sequence[Router], expert_loads: Sequence[Tensor] | None
) -> Tensor:
    """Summarizes the routers of the latest pass, which must have had replay.

    Args:
        model: The patched model.
        routers: All its routers.
        expert_loads: For each router, [experts]: the fraction of the step's choices that each
            expert received.

    Returns:
        [2, tokens]. Row 0 is the fraction of replayed experts that the routers would not have
        chosen. Row 1 is the load-balancing loss, which is 1 under equal loads, and 0 without loads.
    """
    states = _get_router_states(model, routers)
    are_alike = len({(router.top_k, router.num_experts) for router in routers}) == 1
    num_stacked = STACKED_ROUTERS if are_alike else 1
    statistics = []
    for start in range(0, len(routers), num_stacked):
        part = slice(start, start + num_stacked)
        routings = map(_take_routing, states[part], routers[part])
        replayed, preferred, logits = map(torch.stack, zip(*routings, strict=True))
        is_not_preferred = (replayed[..., None] != preferred[:, :, None]).all(3)
        rerouted = (is_not_preferred & (replayed >= 0)).mean(2, dtype=torch.float32)
        if expert_loads:
            loads = torch.stack(tuple(expert_loads[part])) * logits.shape[2]
            balance_losses = torch.bmm(logits.float().softmax(2), loads[..., None])[..., 0]
        else:
            balance_losses = torch.zeros_like(rerouted)
        statistics.append(torch.stack((rerouted, balance_losses)))
    return torch.cat(statistics, 1).mean(1)


def compute_batch_balance_loss(
    model: PreTrainedModel, routers: Sequence[Router], token_indices: Tensor
) -> Tensor:
    """Returns transformers' load-balancing loss of these tokens of the latest pass with replay.

    It pools all routers, and is `top_k` under equal loads.
    """
    loads = []
    mean_probabilities = []
    for router, state in zip(routers, _get_router_states(model, routers), strict=True):
        assert state.logits is not None
        logits = state.logits.reshape(-1, router.num_experts).index_select(0, token_indices)
        state.preferred_experts = None
        state.logits = None
        probabilities = logits.float().softmax(1)
        chosen = probabilities.topk(router.top_k).indices
        loads.append(torch.zeros_like(probabilities).scatter_(1, chosen, 1).mean(0))
        mean_probabilities.append(probabilities.mean(0))
    products = torch.stack(loads).mean(0) * torch.stack(mean_probabilities).mean(0)
    return products.sum() * len(products)
