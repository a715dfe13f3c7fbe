"""Probes of the kernels that record sampling masks, and that normalize over them."""

import numpy as np
import torch
from torch import Tensor

from deepspeed_rl.kernels.logprobs import LogitTransform, token_logprobs
from deepspeed_rl.kernels.masked_logprobs import NO_FILTERS, MaskedSoftmax, TokenSets
from deepspeed_rl.kernels.sampling_mask import DROPPED, HEADER_SIZE, SIZE, sample_with_mask
from deepspeed_rl.self_test.probe import Inputs
from deepspeed_rl.self_test.vocabulary import ROWS, draw_logits, draw_sampler_inputs

MAX_BANS = 8


def run_recorder(inputs: Inputs, vocab_size: int, max_bans: int, width: int) -> list[Tensor]:
    _, _, records = sample_with_mask(*draw_sampler_inputs(inputs, vocab_size, max_bans), width)
    first_id = HEADER_SIZE + max_bans
    columns = torch.arange(first_id + width, device=records.device)
    is_integer = (columns != DROPPED) & (columns < first_id + records[:, SIZE, None])
    dropped = records[:, DROPPED].contiguous().view(torch.float32)
    # The sine sets neighbouring ids far apart, so that a wrong one exceeds the tolerance.
    return [records.where(is_integer, 0).float().sin(), dropped]


def run_masked_logprobs(inputs: Inputs, vocab_size: int, transform: LogitTransform) -> list[Tensor]:
    """Every other row has a list. The rest have filters, a ban, or neither."""
    logits, likely = draw_logits(inputs, vocab_size)
    # A soft cap would make the likely tokens' logits nearly equal, and rounding would order them.
    logits[:, likely] -= 20
    weight = inputs.cast(logits.T.contiguous())
    hidden = inputs.cast(torch.eye(ROWS))
    targets = inputs.upload(likely[torch.arange(ROWS) % len(likely)])

    listed = likely[:5].numpy().astype(np.int32)
    counts = np.tile([len(listed), 0], ROWS // 2)
    filters = np.full((ROWS, 3), NO_FILTERS, np.float32)
    filters[1::8, 0] = 7
    filters[3::8, 2] = 0.3
    banned = np.full((ROWS, MAX_BANS), -1, np.int32)
    banned[1::4, 0] = logits[1::4].argmax(1)
    sets = TokenSets(counts, np.tile(listed, ROWS // 2), filters, banned)
    transform = transform._replace(temperature=0.7)

    def compute_logprobs() -> Tensor:
        return token_logprobs(hidden, weight, None, targets, transform, mask=MaskedSoftmax(sets))

    return inputs.run(compute_logprobs, [weight], with_gradients=True)
