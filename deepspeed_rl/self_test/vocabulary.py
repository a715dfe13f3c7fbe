"""Probes of the kernels that read whole rows of logits: the sampler, and log-probabilities."""

import torch
from torch import Tensor

from deepspeed_rl.kernels.logprobs import LogitTransform, token_logprobs
from deepspeed_rl.kernels.sampler import sample
from deepspeed_rl.self_test.probe import Inputs

ROWS = 16
LIKELY_TOKENS = 64


def draw_logits(inputs: Inputs, vocab_size: int) -> tuple[Tensor, Tensor]:
    """Returns logits, and the few ids that hold nearly all the probability.

    With so few likely tokens, rounding does not change which one is sampled.
    """
    logits = inputs.draw(ROWS, vocab_size)
    likely = inputs.permute(vocab_size)[:LIKELY_TOKENS]
    likely[0] = vocab_size - 1
    logits[:, likely] += 24
    return logits, likely


def draw_sampler_inputs(inputs: Inputs, vocab_size: int, max_bans: int) -> list[Tensor]:
    """Returns the sampler's arguments for eight combinations of settings, each in two rows."""
    logits, _ = draw_logits(inputs, vocab_size)

    def repeat_over_rows(*values: float, dtype: torch.dtype = torch.float32) -> Tensor:
        return inputs.upload(values * (ROWS // len(values)), dtype)

    temperature = repeat_over_rows(1, 0, 0.7, 1, 1, 1, 1.3, 0)
    top_k = repeat_over_rows(-1, -1, -1, 3, -1, -1, 20, -1, dtype=torch.int64)
    top_p = repeat_over_rows(1, 1, 1, 1, 0.3, 1, 0.8, 1)
    min_p = repeat_over_rows(0, 0, 0, 0, 0, 0.5, 0, 0)
    banned = torch.full((ROWS, max_bans), -1)
    # The last combination is greedy, with its best token banned.
    banned[7::8, 0] = logits[7::8].argmax(1)
    seeds = inputs.upload(inputs.permute(ROWS) << 40)
    positions = inputs.upload(inputs.permute(ROWS))
    banned = inputs.upload(banned)
    logits = inputs.cast(logits)
    return [logits, seeds, positions, temperature, top_k, top_p, banned, min_p]


def run_sampler(inputs: Inputs, vocab_size: int, max_bans: int) -> list[Tensor]:
    tokens, logprobs = sample(*draw_sampler_inputs(inputs, vocab_size, max_bans))
    # The sine sets neighbouring ids far apart, so that a wrong token exceeds the tolerance.
    return [tokens.float().sin(), logprobs]


def run_logprobs(
    inputs: Inputs, vocab_size: int, transform: LogitTransform, with_gradients: bool
) -> list[Tensor]:
    """The hidden states are the identity, so both sides get exactly the same logits."""
    logits, likely = draw_logits(inputs, vocab_size)
    weight = inputs.cast(logits.T.contiguous())
    hidden = inputs.cast(torch.eye(ROWS))
    targets = inputs.upload(likely[torch.arange(ROWS) % len(likely)])
    transform = transform._replace(temperature=0.7)

    def compute_logprobs() -> Tensor:
        return token_logprobs(hidden, weight, None, targets, transform, kept_rows=ROWS)

    return inputs.run(compute_logprobs, [weight], with_gradients)
