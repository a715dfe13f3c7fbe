"""Values on the empty GPU read as 0. These patches supply the few that the host needs."""

import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from counters import read_upload
from deepspeed.runtime.zero import partition_parameters, partitioned_param_coordinator, stage3
from layouts import BURST_OUTPUTS, HAS_FIRST_LAYOUT, Burst, Models
from torch import Tensor

from deepspeed_rl import Completion
from deepspeed_rl.kernels import packed_attention

ORDINARY_TOKENS = 3, 1000
NUM_DRAWN_TOKENS = 1 << 16


def supply_offsets() -> None:
    """The PyTorch attention reads its segments' lengths from the device."""
    attend = packed_attention.attend_torch

    @torch.compiler.disable
    def attend_with_offsets(*args: Any) -> Tensor:
        if HAS_FIRST_LAYOUT:
            q, k, v, query_offsets, key_offsets, *others = args
            return attend(q, k, v, read_upload(query_offsets), read_upload(key_offsets), *others)
        *others, metadata, options = args
        metadata = metadata._replace(
            query_offsets=read_upload(metadata.query_offsets),
            key_offsets=read_upload(metadata.key_offsets),
        )
        return attend(*others, metadata, options)

    for module in packed_attention, sys.modules[attend.__module__]:
        module.attend_torch = attend_with_offsets


def supply_tokens(reply_lengths: Iterator[int] | None) -> None:
    """Makes decoding return random tokens. `reply_lengths` says where each reply has its EOS."""
    read = Burst.read
    generator = random.Random(0)
    drawn = np.random.default_rng(0).integers(*ORDINARY_TOKENS, NUM_DRAWN_TOKENS)
    lengths: dict[Completion, int] = {}

    def place_eos(completion: Completion, tokens: np.ndarray, reply_lengths: Iterator[int]) -> None:
        if completion not in lengths:
            lengths[completion] = next(reply_lengths)
        last = lengths[completion] - len(completion.generated_ids) - 1
        if 0 <= last < len(tokens):
            tokens[last] = completion.sampling.eos_token_ids[0]

    def read_random_tokens(burst: Burst) -> Iterator[tuple[Any, ...]]:
        # They go where the device would have put them, which adds little to the host's time.
        tokens = getattr(burst, BURST_OUTPUTS)[0].numpy()
        start = generator.randrange(len(drawn) - tokens.size)
        tokens[:] = drawn[start : start + tokens.size].reshape(tokens.shape)
        if reply_lengths:
            for sequence, row in zip(burst.sequences, tokens, strict=True):
                place_eos(sequence.completion, row, reply_lengths)
        return read(burst)

    Burst.read = read_random_tokens


def skip_comparisons() -> None:
    """These compare values on the device, and would find them wrong."""

    def do_nothing(*_: Any, **__: Any) -> None:
        pass

    def return_finite_norm(*_: Any, **__: Any) -> Tensor:
        return torch.ones(())

    Models._check_reference = do_nothing
    torch.nn.utils.get_total_norm = return_finite_norm  # without ZeRO, the step would be skipped
    for module in partition_parameters, partitioned_param_coordinator, stage3:
        module.assert_ints_same_as_other_ranks = do_nothing


def supply_routers() -> None:
    """Routing is recorded only if tracing finds that the experts get the indices of a top-k."""
    equal = Tensor.equal

    def equal_for_indices(left: Tensor, right: Tensor) -> bool:
        return (left.is_cuda and left.dtype == torch.int64) or equal(left, right)

    Tensor.equal = equal_for_indices


def supply_values(reply_lengths: Iterator[int] | None = None) -> None:
    # cuDNN has no stand-in, and its attention crashes on this driver.
    torch.backends.cuda.enable_cudnn_sdp(False)
    supply_offsets()
    supply_routers()
    supply_tokens(reply_lengths)
    skip_comparisons()
