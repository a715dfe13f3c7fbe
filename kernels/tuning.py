"""Optimizations that no GPU has timed yet. `benchmarks/step.py --without NAME` turns one off, to compare.

They are not settings: results are the same either way, up to rounding.
"""

from dataclasses import dataclass


@dataclass
class Tuning:
    overlapped_bursts: bool = True  # the next burst of decode steps starts before the last is read
    merged_products: bool = True  # linear layers that read the same tensor decode as one product
    shared_prompts: bool = True  # decode attention reads a group's prompt once
    filter_candidates: bool = True  # top-k and top-p search a few candidates, not the vocabulary
    paged_prefill: bool = True  # prefill reads keys from the cache, where they lie
    compiled_prefill: bool = True  # prefill uses the compiled layers
    kept_logits: bool = True  # the backward pass reuses the head's logits


TUNING = Tuning()
