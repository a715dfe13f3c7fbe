"""The probe of the grouped matrix products for mixtures of experts."""

import torch
from torch import Tensor

from deepspeed_rl.kernels.expert_sort import LARGE_BLOCK, sort_choices
from deepspeed_rl.kernels.experts import MEMORY_BOUND_ROWS, expert_product
from deepspeed_rl.self_test.probe import Inputs

# These are the rows of each expert. The kernel uses other tiles for a large batch.
SMALL_BATCH = (3, 0, MEMORY_BOUND_ROWS + 1)
LARGE_BATCH = (5, 0, 4 * MEMORY_BOUND_ROWS + 1)
TOP_K = 2


def run_sort(inputs: Inputs) -> list[Tensor]:
    """Sorts a small batch and one of several blocks. The first and last expert are not local."""
    results = []
    for tokens in (7, LARGE_BLOCK // TOP_K + 3):
        chosen = inputs.upload(inputs.draw(tokens, 4).argsort(1))[:, :TOP_K]
        for indices in sort_choices(chosen, first_expert=1, num_experts=2):
            # The tolerance would hide a large index that is off by one, so bits are compared.
            bits = inputs.upload(range(16))
            results.append((indices.long()[..., None] >> bits) & 1)
    return results


def run_experts(
    inputs: Inputs,
    out_features: int,
    in_features: int,
    is_transposed: bool,
    reads_tokens: bool,
    with_gradients: bool,
) -> list[Tensor]:
    """Multiplies a small batch, as in decoding, and a large one. One expert gets no row."""
    shape = (in_features, out_features) if is_transposed else (out_features, in_features)
    parameter = inputs.cast(inputs.draw(len(SMALL_BATCH), *shape) * in_features**-0.5)

    def run_batch(row_counts: tuple[int, ...], with_gradients: bool) -> list[Tensor]:
        num_rows = sum(row_counts)
        offsets = inputs.upload(torch.tensor([0, *row_counts]).cumsum(0))
        permutation = inputs.permute(num_rows)
        order = inputs.upload(permutation)
        rows = inputs.upload(permutation.argsort().view(-1, TOP_K))
        x = inputs.normal(num_rows, in_features)
        tokens = inputs.normal(num_rows // TOP_K, in_features)

        def multiply(x: Tensor, *token_indices: Tensor, is_gated: bool = False) -> Tensor:
            weight = parameter.mT if is_transposed else parameter
            return expert_product(x, weight, offsets, *token_indices, is_gated=is_gated)

        if not reads_tokens:
            return inputs.run(lambda: multiply(x), [x, parameter], with_gradients)
        leaves = [tokens, parameter]
        results = inputs.run(lambda: multiply(tokens, order, rows), leaves, with_gradients)
        if not is_transposed and out_features % 2 == 0:
            results += inputs.run(lambda: multiply(tokens, order, rows, is_gated=True), [], False)
        return results

    return run_batch(SMALL_BATCH, False) + run_batch(LARGE_BATCH, with_gradients)
