"""Decodes with a second copy of the model, in vLLM. It is tested with vLLM 0.32.0."""

import itertools
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import AutoConfig, PreTrainedModel

from deepspeed_rl.compat.transformers import to_checkpoint_weights
from deepspeed_rl.compat.vllm import hide_false_alarms, keep_random_state, own_engine
from deepspeed_rl.config.rollout import RolloutConfig, SamplingConfig
from deepspeed_rl.errors import InputError
from deepspeed_rl.model.attention import choose_stock_attention
from deepspeed_rl.model.inference_model import InferenceModel, find_language_model
from deepspeed_rl.model.inspect.precision import without_tf32
from deepspeed_rl.model.io.loading import has_adapter
from deepspeed_rl.model.io.metadata import get_metadata
from deepspeed_rl.model.limits import ModelLimits
from deepspeed_rl.plugins import import_extra
from deepspeed_rl.rollout.backends.vllm_settings import (
    PROCESSED,
    check_rollout_config,
    check_sampling,
)
from deepspeed_rl.rollout.base import (
    MAX_GAP_IN_16_BITS,
    MAX_GAP_IN_FP32,
    Completion,
    RolloutRequest,
    TrainingModel,
    convert_config,
)
from deepspeed_rl.rollout.streaming import StreamingEngine
from deepspeed_rl.seeds import derive_seed

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase
    from vllm import LLM, LLMEngine, SamplingParams

# A folder, a hub name, or a vLLM that is already running.
VLLMModel: TypeAlias = "str | os.PathLike[str] | LLM | LLMEngine"

# The start-up comparison samples so many tokens after each of a few random prompts.
PROBE_PROMPTS = 8
PROBE_PROMPT_TOKENS = 16
PROBE_NEW_TOKENS = 4


class VLLMRollout(StreamingEngine):
    """Sends requests to a vLLM engine, and pushes the training weights to it."""

    name = "vllm"

    def __init__(
        self,
        engine: "TrainingModel | VLLMModel | None" = None,
        tokenizer: "PreTrainedTokenizerBase | None" = None,
        cfg: RolloutConfig | None = None,
        *,
        model: "VLLMModel | None" = None,
        max_logprob_gap: float | None = None,
        **llm_options: object,
    ) -> None:
        """Starts vLLM, unless `model` is already running.

        Args:
            engine: It holds the weights that are pushed. A value of `model` may be given here
                instead, and then no weights are pushed.
            tokenizer: The model's tokenizer.
            cfg: The engine's settings.
            model: A folder, a hub name, or a running `vllm.LLM` or `LLMEngine`. The default is the
                path from which `engine`'s model was loaded.
            max_logprob_gap: How far vLLM's log-probabilities may lie from those of `engine`'s
                model at the start, on average. The default is far above what rounding explains.
            **llm_options: These go to `vllm.LLM`.
        """
        is_vllm_model = isinstance(engine, str | os.PathLike) or hasattr(engine, "collective_rpc")
        if model is None and is_vllm_model:
            model = engine
            engine = None
        self._vllm = import_extra("vllm", "vllm", "The vllm engine")
        training_model = None if engine is None else find_language_model(engine)
        self._training_model = training_model
        has_lora = training_model is not None and has_adapter(training_model)
        cfg = convert_config(RolloutConfig, cfg)
        check_rollout_config(cfg, has_lora)
        if not model and training_model is not None:
            model = training_model.config.name_or_path
        if not model:
            raise InputError(
                "The vllm engine needs the option 'model': "
                "a folder, a hub name or a running vllm.LLM."
            )

        hide_false_alarms()
        starts_vllm = isinstance(model, str | os.PathLike)
        if starts_vllm:
            model = self._start_vllm(os.fspath(model), cfg, llm_options)
        elif llm_options:
            raise InputError(
                f"{', '.join(llm_options)} cannot be set on a vLLM engine that is already running."
            )
        self._llm: LLMEngine = getattr(model, "llm_engine", model)
        self._finalizer = own_engine(self, self._vllm, self._llm) if starts_vllm else None
        super().__init__(tokenizer, self._read_limits(tokenizer), cfg)

        # Sleeping drops vLLM's weights, so it needs a training model to get them back from.
        can_sleep = starts_vllm and training_model is not None
        self._uses_sleep_mode = can_sleep and self._llm.model_config.enable_sleep_mode
        self._weights_folder = tempfile.TemporaryDirectory()
        self._id_counter = itertools.count()
        self._request_ids: dict[Completion, str] = {}
        self._requests: dict[str, Completion] = {}
        # This has the length of each prompt that vLLM has yet to compute.
        self._prefill_lengths: dict[Completion, int] = {}
        if self._uses_sleep_mode:
            self._sleep()
        else:
            self._push_weights()
        if training_model is not None:
            self._compare_with(training_model, max_logprob_gap)

    def _start_vllm(self, path: str, config: RolloutConfig, options: dict[str, object]) -> "LLM":
        # With vLLM in this process, the weights are pushed without a file.
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        defaults: dict[str, object] = {
            "logprobs_mode": PROCESSED,
            "max_num_batched_tokens": config.prefill_tokens,
            # Each decoding sequence takes one of a pass's tokens.
            "max_num_seqs": min(config.max_batch_size, config.prefill_tokens),
            "generation_config": "vllm",
            # This means the longest that fits into its memory.
            "max_model_len": -1,
        }
        trust_remote_code = options.get("trust_remote_code", False)
        model_config = AutoConfig.from_pretrained(path, trust_remote_code=trust_remote_code)
        if model_config.get_text_config() is model_config:
            defaults["skip_tokenizer_init"] = True
        else:
            # A multimodal model's processor needs the tokenizer.
            defaults["language_model_only"] = True
        if self._training_model is not None:
            defaults["dtype"] = self._training_model.dtype
            defaults["gpu_memory_utilization"] = 0.3
            defaults["enable_sleep_mode"] = self._training_model.device.type == "cuda"
        if "RANK" in os.environ:
            _check_can_run_on_each_rank(options)
            # This gives each rank an engine of its own.
            defaults["distributed_executor_backend"] = "external_launcher"
        # vLLM turns TF32 off for the whole process, and this turns it back on afterwards.
        with keep_random_state(), without_tf32():
            return self._vllm.LLM(path, **(defaults | options))

    def shutdown(self) -> None:
        """Ends a vLLM that this engine has started. One that was passed in keeps running."""
        super().shutdown()
        if self._finalizer:
            self._finalizer()

    def _check_is_running(self) -> None:
        if self._finalizer and not self._finalizer.alive:
            raise RuntimeError("This vllm engine has been shut down. Build a new one.")

    def _read_limits(self, tokenizer: "PreTrainedTokenizerBase | None") -> ModelLimits:
        config = self._llm.model_config
        eos_ids = config.try_get_generation_config().get("eos_token_id")
        if self._training_model is not None:
            eos_ids = getattr(self._training_model.generation_config, "eos_token_id", eos_ids)
        vocab_size = config.get_vocab_size()
        return ModelLimits.from_sizes(vocab_size, config.max_model_len, tokenizer, eos_ids)

    def _compare_with(self, training_model: PreTrainedModel, max_gap: float | None) -> None:
        """Ends the engine and raises `InputError` if vLLM computes another model than this one."""
        is_fp32 = training_model.dtype == self._llm.model_config.dtype == torch.float32
        max_gap = max_gap or (MAX_GAP_IN_FP32 if is_fp32 else MAX_GAP_IN_16_BITS)
        length = min(PROBE_PROMPT_TOKENS, self.limits.context - PROBE_NEW_TOKENS)
        generator = torch.Generator().manual_seed(0)
        # The vocabulary's end has images' placeholders, and rows that were never trained.
        num_ids = self.limits.vocab_size // 2
        prompts = torch.randint(num_ids, (PROBE_PROMPTS, length), generator=generator, device="cpu")
        prompts = prompts.to(training_model.device)
        sampling = SamplingConfig(PROBE_NEW_TOKENS, eos_token_ids=[], seed=0)
        batch = super().generate(RolloutRequest(prompts, torch.ones_like(prompts)), sampling)
        self.stats.clear()
        assert batch.logprobs is not None

        with _gather(training_model) as model, torch.no_grad():
            logits = model(batch.input_ids[:, :-1], use_cache=False).logits[:, -PROBE_NEW_TOKENS:]
        sampled_ids = batch.input_ids[:, -PROBE_NEW_TOKENS:, None]
        expected = logits.float().log_softmax(-1).gather(-1, sampled_ids)[..., 0]
        gap = (batch.logprobs[:, -PROBE_NEW_TOKENS:] - expected).abs().mean().item()
        if gap <= max_gap:
            return
        if self._finalizer:
            self._finalizer()
        raise InputError(
            f"vLLM's log-probabilities differ from the model's by {gap:.3g} a token, which is far "
            "more than rounding explains. vLLM has its own code for each model, which may ignore a "
            "part of the config, such as Qwen2's head_dim. Use the hybrid engine. "
            f"If that is intended, raise the engine's option max_logprob_gap from {max_gap:g}."
        )

    # The weights.

    def sync_weights(self, step: int) -> None:
        """Pushes the weights, or leaves that to the next wake-up. All ZeRO-3 ranks must call it."""
        self._check_is_running()
        self.version = step
        if self._uses_sleep_mode and not self._is_awake:
            return
        # vLLM may already have sampled their next tokens, with the old weights.
        for completion in self._unfinished:
            self._remove_request(completion)
        self._push_weights()
        for completion in self._unfinished:
            self._add_request(completion)

    def _wake(self) -> None:
        self._check_is_running()
        if self._uses_sleep_mode:
            self._llm.wake_up(["weights"])
            self._push_weights()
            self._llm.wake_up(["kv_cache"])

    def _sleep(self) -> None:
        if self._uses_sleep_mode:
            self._check_is_running()
            # Level 2 drops the weights too.
            self._llm.sleep(level=2)

    def _push_weights(self) -> None:
        if self._training_model is None:
            return
        with _gather(self._training_model) as model:
            if self._has_worker_in_this_process():
                weights = to_checkpoint_weights(model, _list_stored_tensors(model))
                arguments: dict[str, object] = {"weights_iterator": weights.items()}
            else:
                # transformers refuses to save some generation configs that it loads.
                model.generation_config = type(model.generation_config)()
                model.save_pretrained(self._weights_folder.name)
                arguments = {"weights_path": self._weights_folder.name}
            self._llm.collective_rpc("reload_weights", kwargs=arguments)
        # Otherwise vLLM keeps the old cache if anyone else has a request in it.
        self._llm.reset_prefix_cache(reset_running_requests=True)

    def _has_worker_in_this_process(self) -> bool:
        if not hasattr(self._llm, "model_executor"):
            return False
        return self._llm.vllm_config.parallel_config.tensor_parallel_size == 1

    # Requests.

    def _advance(self) -> None:
        self.stats["decode_steps"] += 1
        for request_output in self._llm.step():
            completion = self._requests.get(request_output.request_id)
            if completion is None:
                continue
            if completion in self._prefill_lengths:
                num_cached = request_output.num_cached_tokens or 0
                self.stats["prefill_tokens"] += self._prefill_lengths.pop(completion) - num_cached
            (delta,) = request_output.outputs
            token_ids = list(delta.token_ids)
            logprobs = [
                logprobs_by_id[token_id].logprob
                for token_id, logprobs_by_id in zip(token_ids, delta.logprobs or [], strict=True)
            ]
            self._append_tokens(completion, token_ids, logprobs)
            if request_output.finished and completion.finish_reason is None:
                raise RuntimeError(
                    f"vLLM ended a request early, with the reason {delta.finish_reason!r}."
                )

    def _add_request(self, completion: Completion) -> None:
        request_id = f"deepspeed_rl-{id(self)}-{next(self._id_counter)}"
        prompt = self._vllm.inputs.tokens_input(completion.prompt_ids + completion.generated_ids)
        try:
            self._llm.add_request(request_id, prompt, self._make_sampling_params(completion))
        except self._vllm.exceptions.VLLMValidationError as error:
            # It is no ValueError, so one bad request would otherwise fail all the others.
            raise ValueError(f"vLLM refuses the request: {error}") from None
        self._request_ids[completion] = request_id
        self._requests[request_id] = completion
        # As in the other engines, the last token counts as decoded.
        self._prefill_lengths[completion] = completion.num_tokens - 1

    def _remove_request(self, completion: Completion) -> None:
        self._prefill_lengths.pop(completion, None)
        request_id = self._request_ids.pop(completion, None)
        if request_id is not None:
            del self._requests[request_id]
            # This does nothing if vLLM has finished the request too.
            self._llm.abort_request([request_id])

    def _make_sampling_params(self, completion: Completion) -> "SamplingParams":
        sampling = completion.sampling
        min_tokens = max(0, sampling.min_new_tokens - len(completion.generated_ids))
        check_sampling(sampling, self._llm.model_config.logprobs_mode)
        suppressed_ids = self._keep_known_ids(sampling.suppress_tokens)
        return self._vllm.SamplingParams(
            temperature=max(0.0, sampling.temperature),
            top_p=sampling.top_p,
            top_k=max(0, sampling.top_k),
            min_p=sampling.min_p,
            repetition_penalty=sampling.repetition_penalty,
            logit_bias=dict.fromkeys(suppressed_ids, -100.0) or None,
            max_tokens=completion.num_remaining_tokens,
            min_tokens=min_tokens,
            logprobs=0,
            detokenize=False,
            ignore_eos=True,
            stop_token_ids=self._keep_known_ids(sampling.eos_token_ids or ()),
            # The length is part of the seed, so that a resumed request gets new random numbers.
            seed=derive_seed(sampling.seed or 0, completion.num_tokens),
            output_kind=self._vllm.sampling_params.RequestOutputKind.DELTA,
        )

    def _keep_known_ids(self, token_ids: Sequence[int]) -> list[int]:
        """Drops the ids beyond the vocabulary. They are never sampled, and vLLM refuses them."""
        return [int(token_id) for token_id in token_ids if token_id < self.limits.vocab_size]


def _check_can_run_on_each_rank(options: dict[str, object]) -> None:
    if not dist.is_initialized():
        raise InputError(
            "Under a launcher, call deepspeed.init_distributed() before you build the vllm engine. "
            "vLLM would otherwise make each rank a process group of its own."
        )
    for name in ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"):
        size = options.get(name, 1)
        if isinstance(size, int | float) and size > 1:
            raise InputError(
                "Under a launcher each rank runs a vLLM of its own, with other requests, so one "
                "that is split over ranks would hang. "
                "Remove its parallel size from rollout.options."
            )


@contextmanager
def _gather(training_model: PreTrainedModel) -> Iterator[PreTrainedModel]:
    """Yields the plain model with its whole weights. All ZeRO-3 ranks must enter together."""
    inference_model = InferenceModel(training_model, choose_stock_attention(training_model))
    inference_model.gather()
    try:
        yield inference_model.model
    finally:
        inference_model.release()


def _list_stored_tensors(model: PreTrainedModel) -> dict[str, Tensor]:
    """Returns the tensors that a checkpoint holds, by name. A tied weight is listed once.

    They include buffers such as a router's bias, because vLLM drops those too when it sleeps.
    """
    all_names = dict(model.named_parameters(remove_duplicate=False)).keys()
    tied_names = all_names - dict(model.named_parameters()).keys()
    published_names = get_metadata(model).get("published_names", {})
    return {
        published_names.get(name, name): tensor
        for name, tensor in model.state_dict().items()
        if name not in tied_names
    }
