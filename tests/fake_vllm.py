"""A fake of the part of vLLM 0.32.0 that the engine calls.

It decodes with a transformers model of its own, and asserts what the real vLLM requires.
The tests of `test_vllm.py` hold for both.
"""

import copy
import enum
import random
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

RequestOutputKind = enum.Enum("RequestOutputKind", "CUMULATIVE DELTA FINAL_ONLY")
sampling_params = SimpleNamespace(RequestOutputKind=RequestOutputKind)
inputs = SimpleNamespace(tokens_input=lambda ids: {"type": "token", "prompt_token_ids": ids})


class VLLMValidationError(Exception):
    pass


exceptions = SimpleNamespace(VLLMValidationError=VLLMValidationError)
parallel_state = SimpleNamespace(
    destroy_model_parallel=lambda: None,
    destroy_distributed_environment=lambda: dist.is_initialized() and dist.destroy_process_group(),
)
distributed = SimpleNamespace(parallel_state=parallel_state)


def install(monkeypatch):
    """Makes this module `vllm` for one test, and returns it."""
    monkeypatch.setitem(sys.modules, "vllm", sys.modules[__name__])
    return sys.modules[__name__]


@dataclass
class SamplingParams:
    temperature: float
    top_p: float
    top_k: int
    max_tokens: int
    min_tokens: int
    logprobs: int
    detokenize: bool
    ignore_eos: bool
    stop_token_ids: list
    seed: int
    output_kind: RequestOutputKind
    min_p: float
    repetition_penalty: float
    logit_bias: dict | None

    def __post_init__(self):
        if not isinstance(self.top_k, int):
            raise VLLMValidationError("top_k must be an integer")


class LLM:
    def __init__(
        self,
        model,
        *,
        logprobs_mode="raw_logprobs",
        enable_sleep_mode=False,
        dtype="auto",
        max_num_seqs=256,
        max_num_batched_tokens=16384,
        gpu_memory_utilization=0.9,
        skip_tokenizer_init=False,
        generation_config="auto",
        max_model_len=None,
        language_model_only=False,
        distributed_executor_backend=None,
    ):
        is_multimodal = hasattr(AutoConfig.from_pretrained(model), "vision_config")
        assert not (is_multimodal and skip_tokenizer_init), "its processor needs a tokenizer"
        self.llm_engine = LLMEngine(model, logprobs_mode, enable_sleep_mode, dtype)
        assert max_num_batched_tokens >= max_num_seqs
        self.llm_engine.vllm_config.scheduler_config = SimpleNamespace(
            max_num_batched_tokens=max_num_batched_tokens
        )
        self.collective_rpc = self.llm_engine.collective_rpc
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)
        torch.set_float32_matmul_precision("highest")


def _load_model(path, dtype):
    config = AutoConfig.from_pretrained(path)
    if config.model_type == "qwen2":
        # vLLM's Qwen2 ignores `head_dim`, and cuts the weights to the size that it expects.
        vars(config).pop("head_dim", None)
    with torch.random.fork_rng([]):
        model = AutoModelForCausalLM.from_pretrained(
            path, config=config, dtype=dtype, ignore_mismatched_sizes=True
        )
    return model.requires_grad_(False)


class LLMEngine:
    def __init__(self, path, logprobs_mode, enable_sleep_mode, dtype):
        self.model = _load_model(path, torch.bfloat16 if dtype == "auto" else dtype)
        text_config = self.model.config.get_text_config()
        # vLLM has this attribute only when its workers are in this process.
        self.model_executor = object()
        self.vllm_config = SimpleNamespace(parallel_config=SimpleNamespace(tensor_parallel_size=1))
        self.model_config = SimpleNamespace(
            logprobs_mode=logprobs_mode,
            dtype=self.model.dtype,
            enable_sleep_mode=enable_sleep_mode,
            get_vocab_size=lambda: text_config.vocab_size,
            max_model_len=text_config.max_position_embeddings,
            try_get_generation_config=self.model.generation_config.to_dict,
        )
        self.engine_core = SimpleNamespace(
            shutdown=lambda: parallel_state.destroy_distributed_environment()
        )
        # Tests read the weights that were pushed from here.
        self.pushed = {}
        self._requests = {}
        self._scheduled_ids = set()
        self._sleeping_tags = set()
        self._cache_is_stale = False

    def add_request(self, request_id, prompt, params):
        assert isinstance(request_id, str)
        assert request_id not in self._requests
        assert 0 <= params.temperature <= 2
        assert params.output_kind is RequestOutputKind.DELTA
        assert params.ignore_eos
        assert params.logprobs == 0
        assert prompt["type"] == "token"
        named_ids = [*params.stop_token_ids, *(params.logit_bias or ())]
        if max(named_ids, default=0) >= self.model_config.get_vocab_size():
            raise VLLMValidationError("out-of-vocab token ids")
        token_ids = list(prompt["prompt_token_ids"])
        generator = torch.Generator().manual_seed(params.seed)
        self._requests[request_id] = (token_ids, copy.copy(params), generator)

    def abort_request(self, request_ids):
        for request_id in request_ids:
            self._requests.pop(request_id, None)

    def step(self):
        assert self._requests
        assert not self._sleeping_tags
        assert not self._cache_is_stale
        # With asynchronous scheduling, a request's first step gives no token yet.
        request_ids = [each for each in self._requests if each in self._scheduled_ids]
        self._scheduled_ids = set(self._requests)
        return [self._decode_token(request_id) for request_id in request_ids]

    def _decode_token(self, request_id):
        token_ids, params, generator = self._requests[request_id]
        token_id, logprob = self._sample(token_ids, params, generator)
        token_ids.append(token_id)
        params.min_tokens -= 1
        params.max_tokens -= 1
        finished = token_id in params.stop_token_ids or params.max_tokens == 0
        if finished:
            del self._requests[request_id]
        logprobs_by_id = {token_id: SimpleNamespace(logprob=logprob)}
        delta = SimpleNamespace(token_ids=[token_id], logprobs=[logprobs_by_id])
        return SimpleNamespace(
            request_id=request_id, outputs=[delta], finished=finished, num_cached_tokens=0
        )

    def _sample(self, token_ids, params, generator):
        raw_logits = self.model(torch.tensor([token_ids])).logits[0, -1].float()
        logits = raw_logits.clone()
        for token_id, bias in (params.logit_bias or {}).items():
            logits[token_id] += bias
        seen = logits[token_ids]
        penalty = params.repetition_penalty
        logits[token_ids] = torch.where(seen > 0, seen / penalty, seen * penalty)
        logits /= params.temperature or 1
        if params.min_tokens > 0:
            # vLLM bans the model's own EOS token too, even with `ignore_eos`.
            logits[[*params.stop_token_ids, self.model.generation_config.eos_token_id]] = -torch.inf
        probabilities = logits.softmax(0)
        logits[probabilities < params.min_p * probabilities.max()] = -torch.inf
        if 0 < params.top_k < len(logits):
            lowest_kept = logits.topk(params.top_k).values[-1]
            logits[logits < lowest_kept] = -torch.inf
        if params.top_p < 1:
            probabilities, order = logits.softmax(0).sort()
            logits[order[probabilities.cumsum(0) <= 1 - params.top_p]] = -torch.inf
        if params.temperature:
            token_id = int(torch.multinomial(logits.softmax(0), 1, generator=generator))
        else:
            token_id = int(logits.argmax())
        is_raw = self.model_config.logprobs_mode == "raw_logprobs"
        reported_logits = raw_logits if is_raw else logits
        return token_id, reported_logits.log_softmax(0)[token_id].item()

    def collective_rpc(self, method, kwargs):
        assert method == "reload_weights"
        assert "weights" not in self._sleeping_tags
        if "weights_path" in kwargs:
            self.model = _load_model(kwargs["weights_path"], self.model.dtype)
        else:
            assert hasattr(self, "model_executor")
            state_dict = self.model.state_dict()
            for name, weight in kwargs["weights_iterator"]:
                self.pushed[name] = weight.clone()
                if name in state_dict:
                    state_dict[name].copy_(weight[tuple(map(slice, state_dict[name].shape))])
        self._cache_is_stale = True

    def reset_prefix_cache(self, reset_running_requests=False):
        # vLLM cannot reset the cache while running requests hold blocks of it.
        if reset_running_requests or not self._requests:
            self._cache_is_stale = False

    def sleep(self, level):
        assert self.model_config.enable_sleep_mode
        assert not self._requests
        self._sleeping_tags = {"weights", "kv_cache"}
        if level == 2:
            for parameter in self.model.parameters():
                parameter.fill_(torch.nan)

    def has_unfinished_requests(self):
        return bool(self._requests)

    def wake_up(self, tags):
        self._sleeping_tags -= set(tags)
