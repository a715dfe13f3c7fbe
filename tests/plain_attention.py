"""Attention, written out."""

import torch


def by_hand(q, k, v, scale, window, softcap, sinks=None):
    """One query [heads, D] after all its keys [tokens, KV heads, D]."""
    k, v = (x[-window:].double().repeat_interleave(len(q) // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("hd,thd->ht", q.double(), k) * scale
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    scores = scores if sinks is None else torch.cat((scores, sinks.double()[:, None]), 1)
    return torch.einsum("ht,thd->hd", scores.softmax(1)[:, : len(v)], v)
