"""Makes the loss that of the policy that sampled, which could choose only among some tokens.

A loss sees the policy's probabilities within each action's set. Whatever compares the policy with
another model still compares the two over the whole vocabulary, so equal models have a KL of 0.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepspeed_rl.algorithms.losses import Actions
from deepspeed_rl.config.rollout import SamplingConfig
from deepspeed_rl.distributed import collectives
from deepspeed_rl.errors import warn_once
from deepspeed_rl.kernels.masked_logprobs import NO_FILTERS, TokenSets
from deepspeed_rl.model.policy import PolicyOutput
from deepspeed_rl.monitoring.logs import Metrics
from deepspeed_rl.rollout.base import MAX_EOS_IDS
from deepspeed_rl.rollout.sampling_masks import LISTED, decode_masks
from deepspeed_rl.rollout.streaming import StreamingEngine
from deepspeed_rl.trainer.dispatch import MicroBatch
from deepspeed_rl.types import Experience


class StepMasks(NamedTuple):
    """The sampling masks of this rank's sequences in one step."""

    sets: list[TokenSets]  # One for each sequence.
    log_masses: Tensor  # [actions]: the log of the sampler's probability of the set, or NaN.
    metrics: Metrics

    @staticmethod
    def restrict(
        actions: Actions, output: PolicyOutput, batch: MicroBatch, is_old: bool
    ) -> Actions:
        """Moves a micro-batch's actions from the whole vocabulary into their sets.

        `is_old` is True while the weights are still those from before the step's first update.
        """
        logprobs = output.masked_logprobs
        if is_old:
            batch.values["old_masked_logprobs"] = logprobs.detach()
        old_logprobs = batch.values["old_masked_logprobs"]

        # Where the sampler has not reported its set's probability, the old policy's stands in.
        log_masses = batch.values["sampled_log_masses"]
        log_masses = log_masses.where(~log_masses.isnan(), actions.old_logprobs - old_logprobs)
        assert actions.sampled_logprobs is not None
        reference_logprobs = actions.reference_logprobs
        if reference_logprobs is not None:
            # This keeps their difference from the policy's, and its gradient, as they were.
            reference_logprobs = logprobs - (actions.logprobs - reference_logprobs)
        return dataclasses.replace(
            actions,
            logprobs=logprobs,
            old_logprobs=old_logprobs,
            sampled_logprobs=actions.sampled_logprobs - log_masses,
            reference_logprobs=reference_logprobs,
        )


class _SequenceMasks(NamedTuple):
    sets: TokenSets
    log_masses: np.ndarray  # [actions]
    sizes: np.ndarray  # [actions], or NaN where no set was recorded.
    is_inexact: np.ndarray  # [actions]: True where the trainer's own logits choose the set.


class MaskReader:
    """Gives each action the set that was recorded for it, or else the run's filters and bans."""

    def __init__(self, sampling: SamplingConfig, engine: StreamingEngine) -> None:
        limits = engine.limits
        self._sampling = sampling
        self._vocab_size = limits.vocab_size
        self._filters = (max(sampling.top_k, 0), sampling.top_p, sampling.min_p)
        eos_ids = limits.eos_ids if sampling.eos_token_ids is None else sampling.eos_token_ids
        self._early_bans = [*eos_ids, *sampling.suppress_tokens][:MAX_EOS_IDS]
        self._is_recorded = engine.records_sampling_masks
        if not self._is_recorded and self._filters != NO_FILTERS:
            warn_once(
                f"The {engine.name!r} engine does not report which tokens its filters kept, so "
                "the trainer falls back to filtering its own logits. That gives other sets once "
                "the weights differ from the sampler's. The hybrid and hf engines record them."
            )

    def read(self, sequences: Sequence[Experience]) -> StepMasks:
        """All ranks call it, each with its own sequences."""
        masks = [self._read_sequence(sequence) for sequence in sequences]
        log_masses = np.concatenate([np.zeros(0), *(each.log_masses for each in masks)])
        sizes = np.concatenate([np.zeros(0), *(each.sizes for each in masks)])
        is_inexact = np.concatenate([np.zeros(0), *(each.is_inexact for each in masks)])

        values = np.stack((sizes, np.exp(log_masses), is_inexact))
        sums = np.stack((np.nansum(values, 1), (~np.isnan(values)).sum(1)))
        totals, counts = collectives.all_reduce_sum(torch.from_numpy(sums))
        names = ("sampling_mask/size", "sampling_mask/probability", "sampling_mask/inexact")
        metrics = dict(zip(names, (totals / counts).tolist(), strict=True))
        return StepMasks([each.sets for each in masks], torch.from_numpy(log_masses), metrics)

    def _read_sequence(self, sequence: Experience) -> _SequenceMasks:
        action_mask = sequence.as_array("action_mask")
        entries = decode_masks(sequence.sampling_masks, sequence.as_array("tokens"), action_mask)
        num_actions = sequence.action_count
        recorded = np.flatnonzero(action_mask).searchsorted(entries.positions)
        filters = np.full((num_actions, 3), NO_FILTERS, np.float32)
        banned = np.full((num_actions, MAX_EOS_IDS), -1, np.int32)
        if len(recorded) < num_actions:
            self._fill_in_settings(sequence, filters, banned)
            filters[recorded] = NO_FILTERS
            banned[recorded] = -1

        is_listed = entries.tops == LISTED
        counts = np.zeros(num_actions, np.int64)
        counts[recorded] = entries.counts * is_listed
        is_listed_id = np.repeat(is_listed, entries.counts)
        num_bans = entries.counts * ~is_listed
        rows, columns = np.nonzero(np.arange(MAX_EOS_IDS) < num_bans[:, None])
        banned[recorded[rows], columns] = entries.ids[~is_listed_id]
        num_allowed = self._vocab_size - num_bans
        filters[recorded, 0] = entries.tops * (entries.tops < num_allowed)

        log_masses = np.full(num_actions, np.nan)
        log_masses[recorded] = entries.log_masses
        sizes = np.full(num_actions, np.nan)
        sizes[recorded] = np.where(is_listed, entries.counts, entries.tops.clip(max=num_allowed))
        sets = TokenSets(counts, entries.ids[is_listed_id], filters, banned)
        return _SequenceMasks(sets, log_masses, sizes, (filters != NO_FILTERS).any(1))

    def _fill_in_settings(
        self, sequence: Experience, filters: np.ndarray, banned: np.ndarray
    ) -> None:
        """Writes, in place, the filters and bans that the run samples each action with."""
        sampling = self._sampling
        is_sampled = np.ones(len(filters), np.bool_)
        if self._is_recorded:
            # These engines always report log-probabilities, so a workflow has written the others.
            is_sampled = ~np.isnan(sequence.as_array("logprobs"))
        filters[is_sampled] = self._filters
        banned[is_sampled, : len(sampling.suppress_tokens)] = sampling.suppress_tokens
        lengths = np.array(sequence.turn_lengths or [len(filters)])
        index_in_turn = np.arange(len(filters)) - np.repeat(lengths.cumsum() - lengths, lengths)
        is_early = is_sampled & (index_in_turn < sampling.min_new_tokens)
        banned[is_early, : len(self._early_bans)] = self._early_bans
