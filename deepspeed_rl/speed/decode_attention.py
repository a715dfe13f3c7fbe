"""The time of attention in decoding, as our kernels run it. They read more than the floor does."""

import math
from collections import Counter
from collections.abc import Iterable

from deepspeed_rl.kernels.decode_attention import MIN_CASCADE_ROWS, PREFIX_GROUP_SIZE
from deepspeed_rl.model.spec import AttentionShape
from deepspeed_rl.speed import floor
from deepspeed_rl.speed.rates import Rates


def compute_attention_seconds(
    shapes: Iterable[AttentionShape], replies: floor.Replies, rates: Rates, has_cascade: bool
) -> float:
    """Returns the seconds of these layers in all decode steps, at the device's full rates."""
    one_by_one = replies.split_groups(1)
    cascaded = one_by_one
    if has_cascade and len(replies.lengths) >= MIN_CASCADE_ROWS:
        cascaded = replies.split_groups(PREFIX_GROUP_SIZE)

    seconds = 0.0
    for shape, num_layers in Counter(shapes).items():
        window = shape.window or math.inf
        readers = one_by_one if shape.window or shape.latent else cascaded
        # A layer that reuses another's keys and values reads them again.
        token_bytes = shape._replace(kv_source=None).kv_numel * shape.dtype.itemsize
        moved = token_bytes * floor.count_cached_tokens(readers, window).sum()
        # Each head is multiplied with the whole latent, as its key and as its value.
        width = sum(shape.latent) if shape.latent else shape.head_dim + shape.value_dim
        flops = 2 * shape.heads * width * floor.count_cached_tokens(one_by_one, window).sum()
        seconds += num_layers * max(moved / rates.bandwidth, flops / rates.flops)
    return float(seconds)
