"""Which of our settings vLLM can follow. This needs no vLLM, so a dry run checks them too."""

from dataclasses import replace

from deepspeed_rl.config.rollout import RolloutConfig, SamplingConfig
from deepspeed_rl.config.settings import Settings
from deepspeed_rl.errors import InputError
from deepspeed_rl.rollout.base import MAX_GAP_IN_16_BITS

# The trainer's log-probabilities are taken after the temperature and before the filters. vLLM's
# are taken either before both or after both.
RAW = "raw_logprobs"
PROCESSED = "processed_logprobs"
# vLLM silently raises a lower temperature, and refuses a higher one.
MIN_TEMPERATURE = 0.01
MAX_TEMPERATURE = 2.0


def configure_vllm(rl: Settings) -> RolloutConfig:
    """Returns the engine's settings for a run, or raises `InputError` if vLLM cannot serve it."""
    check_rollout_config(rl.rollout, has_lora=bool(rl.lora))
    options = dict(rl.rollout.options)
    if rl.trust_remote_code and not hasattr(options.get("model"), "collective_rpc"):
        options.setdefault("trust_remote_code", True)
    if _is_filtered(rl.sampling) or _is_filtered(rl.eval_sampling):
        options.setdefault("logprobs_mode", RAW)
    if rl.max_logprob_gap:
        # A tight limit is meant for the run's own text, and the engine compares random tokens.
        options.setdefault("max_logprob_gap", max(rl.max_logprob_gap, MAX_GAP_IN_16_BITS))
    for key, sampling in ("sampling", rl.sampling), ("eval.sampling", rl.eval_sampling):
        try:
            check_sampling(sampling, options.get("logprobs_mode", PROCESSED))
        except ValueError as error:
            raise InputError(f"rl.{key}: {error}.") from None
    return replace(rl.rollout, options=options)


def check_rollout_config(config: RolloutConfig, has_lora: bool) -> None:
    if has_lora or config.fp32_head:
        raise InputError(
            "The vllm engine works with neither LoRA nor fp32_head. Use the hybrid engine."
        )
    if config.kv_cache_tokens:
        raise InputError(
            "The vllm engine does not take kv_cache_tokens, because vLLM sizes its cache in bytes. "
            "Set gpu_memory_utilization or kv_cache_memory_bytes in the rollout's options."
        )


def check_sampling(sampling: SamplingConfig, logprobs_mode: str) -> None:
    """Raises `ValueError` if vLLM's tokens or log-probabilities would differ from the others'."""
    temperature = sampling.temperature
    if temperature > 0 and not MIN_TEMPERATURE <= temperature <= MAX_TEMPERATURE:
        raise ValueError(
            f"vLLM takes a temperature in [{MIN_TEMPERATURE}, {MAX_TEMPERATURE}]; got {temperature}"
        )
    if temperature > 0 and sampling.min_p and sampling.top_p < 1:
        raise ValueError(
            "vLLM applies min_p before top_p, and so would keep fewer tokens than the other "
            "engines. Use only one of the two"
        )
    is_scaled = temperature > 0 and temperature != 1
    if logprobs_mode == RAW and not is_scaled:
        return
    if logprobs_mode == PROCESSED and not _is_filtered(sampling):
        return
    raise ValueError(
        f"with logprobs_mode={logprobs_mode!r}, vLLM would report other log-probabilities than the "
        "trainer's. 'raw_logprobs' needs a temperature of 1; 'processed_logprobs' needs top_k, "
        "top_p, min_p, min_new_tokens, repetition_penalty and suppress_tokens off. "
        "Set logprobs_mode in rollout.options. To have both, use the hybrid engine"
    )


def _is_filtered(sampling: SamplingConfig) -> bool:
    return bool(
        sampling.top_k > 0
        or sampling.top_p < 1
        or sampling.min_p
        or sampling.min_new_tokens
        or sampling.repetition_penalty != 1
        or sampling.suppress_tokens
    )
