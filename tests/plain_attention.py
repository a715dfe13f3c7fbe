"""Attention, written out."""

import torch


def by_hand(q, k, v, scale, window, softcap):
    """One query [heads, D] after all its keys [tokens, KV heads, D]."""
    k, v = (x[-window:].double().repeat_interleave(len(q) // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("hd,thd->ht", q.double(), k) * scale
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    return torch.einsum("ht,thd->hd", scores.softmax(1), v)
