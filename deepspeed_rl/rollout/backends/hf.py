"""Decodes with transformers' `generate`. It is slow, but right for any model."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from deepspeed_rl.model.attention import choose_stock_attention
from deepspeed_rl.model.forward import compute_plain_logits, use_fp32_head
from deepspeed_rl.model.inference_model import InferenceModel
from deepspeed_rl.model.inspect.precision import compute_relative_error, exact_matmuls
from deepspeed_rl.model.inspect.tracing import UnsupportedModel
from deepspeed_rl.model.inspect.verification import FP32_TOLERANCE, check_causal, replicate_in_fp32
from deepspeed_rl.model.spec import describe_model
from deepspeed_rl.rollout.base import MAX_EOS_IDS, Completion
from deepspeed_rl.rollout.batches import left_pad
from deepspeed_rl.rollout.local import LocalEngine
from deepspeed_rl.rollout.sampler_state import SamplerState, has_repetition_penalty
from deepspeed_rl.self_test.kernels import list_sampler_probes
from deepspeed_rl.self_test.probe import run_probes

logger = logging.getLogger(__name__)

# It takes a step's logits [rows, vocab_size], and returns the tokens [rows] and whether to stop.
ChooseTokens = Callable[[Tensor], tuple[Tensor, bool]]


class HFRollout(LocalEngine):
    """Uses the hybrid engine's sampler, so a seed gives the same tokens in both engines."""

    name = "hf"
    records_sampling_masks = True

    def _prepare_model(self, inference_model: InferenceModel) -> None:
        model = inference_model.model
        # The model's own generation config would add penalties and filters.
        model.generation_config = GenerationConfig()
        check_causal(model)
        self._spec = describe_model(model)

        self._can_pad = False
        self._can_use_cache = False
        try:
            fp32_model = replicate_in_fp32(model, choose_stock_attention(model))
        except UnsupportedModel:
            problem = "cannot be checked for a model that does not run in fp32"
        else:
            problem = "does not match this model's forward"
            with exact_matmuls():
                self._can_pad = _generate_matches_forward(fp32_model, padding=6)
                self._can_use_cache = self._can_pad or _generate_matches_forward(fp32_model, 0)
        if not self._can_use_cache:
            logger.warning("`generate` %s, so decoding falls back to using no cache.", problem)

        if self.config.fp32_head:
            use_fp32_head(model)
        device = inference_model.device
        mask_width = self.config.sampling_mask_width
        probes = list_sampler_probes(
            self.limits.vocab_size, MAX_EOS_IDS, device, torch.float32, mask_width
        )
        run_probes(probes, device)

    def _add_request(self, completion: Completion) -> None:
        needed = completion.max_kv_tokens
        limit = self.config.kv_cache_tokens
        if limit and needed > limit:
            raise ValueError(
                f"the request needs {needed} tokens of KV cache, and kv_cache_tokens is {limit}"
            )

    def _advance(self) -> None:
        assert self._inference_model
        batch, num_steps = self._schedule_batch()
        rows = [completion.prompt_ids + completion.generated_ids for completion in batch]
        self.stats["prefill_tokens"] += sum(len(row) - 1 for row in rows)

        def choose_tokens(logits: Tensor) -> tuple[Tensor, bool]:
            token_ids, logprobs, *records = sampler.sample_next(logits)
            if records:
                _append_masks(batch, records[0])
            outputs = zip(batch, token_ids.tolist(), logprobs.tolist(), strict=True)
            for completion, token_id, logprob in outputs:
                if completion.finish_reason is None:
                    self._append_tokens(completion, [token_id], [logprob])
            self.stats["decode_steps"] += 1
            return token_ids, all(completion.finish_reason for completion in batch)

        generate = _generate_with_cache if self._can_use_cache else _generate_without_cache
        with self._inference_context():
            penalty_ids = self.limits.vocab_size if has_repetition_penalty(batch) else 0
            device = self._inference_model.device
            sampler = SamplerState(len(batch), device, penalty_ids, self.config.sampling_mask_width)
            sampler.load(batch)
            generate(self._inference_model.model, rows, num_steps, choose_tokens)

    def _schedule_batch(self) -> tuple[list[Completion], int]:
        """Returns the oldest requests that fit into one padded batch, and its number of steps."""
        config = self.config
        oldest = next(iter(self._unfinished))
        batch: list[Completion] = []
        width = 0
        num_steps = 0
        for completion in self._unfinished:
            if not self._can_pad and completion.num_tokens != oldest.num_tokens:
                continue
            request_limit = completion.sampling.continuous_batch_size or config.max_batch_size
            if len(batch) >= min(config.max_batch_size, request_limit):
                break
            new_width = max(width, completion.num_tokens)
            new_num_steps = max(num_steps, completion.num_remaining_tokens)
            kv_tokens = (len(batch) + 1) * (new_width - 1 + new_num_steps)
            if config.kv_cache_tokens and kv_tokens > config.kv_cache_tokens:
                break
            batch.append(completion)
            width = new_width
            num_steps = new_num_steps
        # Finished rows keep growing with the batch, and must stay inside the context.
        num_steps = min(num_steps, self.limits.context - width)
        return batch, min(num_steps, config.new_tokens_per_chunk or num_steps)


def _append_masks(batch: list[Completion], records: Tensor) -> None:
    """Gives each unfinished request the sampling mask of its next token."""
    from deepspeed_rl.rollout.sampling_masks import MaskEncoder

    masks = MaskEncoder(records[:, None].cpu().numpy())
    for row, completion in enumerate(batch):
        if completion.finish_reason is None:
            masks.append(completion, row, num_tokens=1)


def _generate_with_cache(
    model: PreTrainedModel, rows: list[list[int]], num_steps: int, choose_tokens: ChooseTokens
) -> None:
    """Runs greedy `generate`, with a logits processor that forces the chosen tokens."""
    is_done = False

    def force_tokens(_ids: Tensor, logits: Tensor) -> Tensor:
        nonlocal is_done
        token_ids, is_done = choose_tokens(logits)
        return torch.zeros_like(logits).scatter_(1, token_ids[:, None], 1.0)

    def should_stop(ids: Tensor, *_: object, **__: object) -> Tensor:
        return torch.full((len(ids),), is_done, device=ids.device)

    ids, mask = left_pad(rows, 0, model.device)
    model.generate(
        input_ids=ids,
        attention_mask=mask,
        max_new_tokens=num_steps,
        do_sample=False,
        synced_gpus=False,
        logits_processor=[force_tokens],
        stopping_criteria=[should_stop],
    )


def _generate_without_cache(
    model: PreTrainedModel, rows: list[list[int]], num_steps: int, choose_tokens: ChooseTokens
) -> None:
    """Runs the whole forward for every token. All rows must have the same length."""
    ids = torch.tensor(rows, device=model.device)
    for _ in range(num_steps):
        logits = compute_plain_logits(model, ids)[:, -1].float()
        token_ids, is_done = choose_tokens(logits)
        if is_done:
            return
        ids = torch.cat((ids, token_ids[:, None]), 1)


def _generate_matches_forward(model: PreTrainedModel, padding: int) -> bool:
    """True if `generate` gives the plain forward's logits for a prompt with so much padding.

    Some models count padding as text, and some get other positions from `generate` than from their
    forward.
    """
    prompt = [4, 5, 7]
    other_row = [7] * (len(prompt) + padding)
    forced_token = 6
    num_steps = 3
    step_logits = []

    def record_logits(logits: Tensor) -> tuple[Tensor, bool]:
        step_logits.append(logits[0].clone())
        return torch.full((len(logits),), forced_token, device=logits.device), False

    try:
        _generate_with_cache(model, [prompt, other_row], num_steps, record_logits)
    except torch.OutOfMemoryError:
        raise
    except Exception:
        return False
    ids = torch.tensor([prompt + [forced_token] * (num_steps - 1)], device=model.device)
    expected = compute_plain_logits(model, ids)[0, -num_steps:]
    return compute_relative_error(torch.stack(step_logits), expected) < FP32_TOLERANCE
