"""Finds the settings that can change a step's time by much, and that its estimate ignores."""

from deepspeed_rl.config.deepspeed_part import DeepSpeedSettings
from deepspeed_rl.config.rollout import RolloutConfig
from deepspeed_rl.config.settings import Settings

# These switch on timers or logs that wait for the device.
SWITCHES = ("wall_clock_breakdown", "memory_breakdown", "steps_per_print")
PROFILER_BLOCKS = ("flops_profiler", "comms_logger")
# These optimizers do little more than read and write their states.
PLAIN_OPTIMIZERS = ("adam", "adamw", "sgd", "lion")


def list_uncounted_settings(rl: Settings, deepspeed: DeepSpeedSettings, on_gpu: bool) -> list[str]:
    """Returns the keys of those that this run uses."""
    is_used = {
        "rl.lora": rl.lora,
        "rl.fp32_head": rl.fp32_head,
        "rl.compile": rl.compile not in (None, on_gpu),
        "rl.fast_paths": not all(vars(rl.fast_paths).values()),
        "rl.auxiliary_models": rl.auxiliary_models,
        "rl.ray": rl.ray,
        "rl.algorithm.critic.warmup_steps": rl.algorithm.critic.warmup_steps,
        "rl.rollout.compile": rl.rollout.compile not in (None, on_gpu),
        "rl.rollout.prefill_tokens": rl.rollout.prefill_tokens < RolloutConfig.prefill_tokens,
        "rl.rollout.new_tokens_per_chunk": rl.rollout.new_tokens_per_chunk,
        "rl.rollout.options": rl.rollout.options,
        "rl.sampling.top_k": rl.sampling.top_k > 0,
        "rl.sampling.top_p": rl.sampling.top_p < 1,
        "rl.sampling.min_p": rl.sampling.min_p,
        "rl.sampling.repetition_penalty": rl.sampling.repetition_penalty != 1,
    }
    config = deepspeed.config
    critic_optimizer = deepspeed.critic_config["optimizer"]
    is_used |= {
        "optimizer.type": config["optimizer"]["type"].lower() not in PLAIN_OPTIMIZERS,
        "rl.algorithm.critic.optimizer": critic_optimizer["type"].lower() not in PLAIN_OPTIMIZERS,
        "zero_optimization beyond its stage": config["zero_optimization"].keys() - {"stage"},
    }
    is_used |= {key: config.get(key) for key in ("communication_data_type", *SWITCHES)}
    is_used |= {key: config.get(key, {}).get("enabled") for key in PROFILER_BLOCKS}
    return [key for key, value in is_used.items() if value]
