"""Checks the DeepSpeed part of ds.json, and fills in what a run needs.

DeepSpeed itself ignores many keys that it does not know.
"""

import copy
import math
import typing
from typing import Any, NamedTuple

import pydantic
import torch
from deepspeed.runtime.config import DeepSpeedConfig, DeepSpeedConfigError
from deepspeed.runtime.precision_config import DeepSpeedBF16Config, DeepSpeedFP16Config
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

from deepspeed_rl.concurrency.devices import is_bf16_gpu
from deepspeed_rl.config.algorithm import CriticSettings
from deepspeed_rl.config.auto_values import fill_auto_values, get_params
from deepspeed_rl.config.optimizer import list_rate_keys, resolve_optimizer, resolve_scheduler
from deepspeed_rl.config.reading import Config, check_keys
from deepspeed_rl.config.settings import Settings
from deepspeed_rl.errors import InputError, first_line, warn_once
from deepspeed_rl.plugins import import_extra

DEFAULT_STAGE = 2
BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
KNOWN_KEYS = {
    *BATCH_KEYS,
    "aio",
    "activation_checkpointing",
    "bf16",
    "bfloat16",
    "checkpoint",
    "comet",
    "comms_logger",
    "communication_data_type",
    "csv_monitor",
    "data_types",
    "dataloader_drop_last",
    "disable_allgather",
    "disable_python_gc",
    "dump_state",
    "flops_profiler",
    "fp16",
    "gradient_clipping",
    "gradient_predivide_factor",
    "log_level",
    "memory_breakdown",
    "optimizer",
    "prescale_gradients",
    "rl",
    "scheduler",
    "steps_per_print",
    "tensorboard",
    "timers",
    "wall_clock_breakdown",
    "wandb",
    "zero_allow_untested_optimizer",
    "zero_force_ds_cpu_optimizer",
    "zero_optimization",
    "hybrid_engine",
    "$schema",
}
# DeepSpeed knows these keys, and we refuse them. They split the model, change the gradient's scale,
# or make the sampler and the trainer differ.
UNSUPPORTED_KEYS = (
    "autotuning",
    "compile",
    "data_efficiency",
    "expert_parallel",
    "gradient_allreduce_op",
    "amp",
    "managed_gradient_accumulation",
    "pipeline",
    "sequence_parallel_size",
    "tensor_parallel",
    "torch_autocast",
    "weight_quantization",
)
MONITOR_BLOCKS = ("tensorboard", "wandb", "csv_monitor", "comet")
DATA_TYPE_KEYS = ("grad_accum_dtype", "param_dtype", "buffer_dtype", "keep_in_fp32_modules")
# DeepSpeed declares the keys of these blocks in pydantic models.
BLOCK_MODELS = {
    "zero_optimization": DeepSpeedZeroConfig,
    "bf16": DeepSpeedBF16Config,
    "fp16": DeepSpeedFP16Config,
}


class DeepSpeedSettings(NamedTuple):
    """The DeepSpeed part of a config, checked and with its defaults filled in.

    Attributes:
        config: The policy's config, without the batch keys, which the next two fields replace.
        update_size: The number of episodes in one optimizer update, over all ranks.
        micro_batch_size: The most sequences in a micro-batch, if the config limits them.
        critic_config: The same as `config`, with the critic's optimizer and scheduler.
    """

    config: dict[str, Any]
    update_size: int
    micro_batch_size: int | None
    critic_config: dict[str, Any]

    @property
    def stage(self) -> int:
        return self.config["zero_optimization"].get("stage", 0)

    @property
    def precision(self) -> str:
        """The name of the weights' dtype."""
        if self.config["bf16"]["enabled"]:
            return "bfloat16"
        if self.config["fp16"]["enabled"]:
            return "float16"
        return "float32"

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.precision)


class _EngineSettings(NamedTuple):
    config: dict[str, Any]
    update_size: int
    micro_batch_size: int | None


def resolve_deepspeed(
    config: Config,
    world_size: int,
    device: torch.device,
    hidden_size: int,
    epoch_rows: int | None = None,
) -> DeepSpeedSettings:
    """Checks `config.deepspeed`, and returns it completed for the policy and for the critic.

    Some "auto" values depend on the model's `hidden_size`. Others depend on `epoch_rows`, which is
    given if each epoch ends with a step of the rows that are left.
    """
    policy = _resolve_engine(
        config.deepspeed, config.rl, world_size, device, hidden_size, epoch_rows
    )

    critic_settings = config.rl.algorithm.critic
    critic_blocks = config.deepspeed | {"optimizer": critic_settings.optimizer}
    critic_blocks.pop("scheduler", None)
    has_default_optimizer = critic_settings.optimizer == CriticSettings().optimizer
    if critic_settings.scheduler:
        critic_blocks["scheduler"] = critic_settings.scheduler
    if has_default_optimizer and list_rate_keys(get_params(critic_settings.scheduler)):
        # The default's learning rate is no choice that the scheduler could contradict.
        critic_blocks["optimizer"] = {"type": critic_settings.optimizer["type"]}
    try:
        critic = _resolve_engine(
            critic_blocks, config.rl, world_size, device, hidden_size, epoch_rows
        )
    except InputError as error:
        raise InputError(f"In rl.algorithm.critic: {error}") from None
    return DeepSpeedSettings(
        policy.config, policy.update_size, policy.micro_batch_size, critic.config
    )


def _resolve_engine(
    blocks: dict[str, Any],
    rl: Settings,
    world_size: int,
    device: torch.device,
    hidden_size: int,
    epoch_rows: int | None,
) -> _EngineSettings:
    config = copy.deepcopy(blocks)
    _normalize_keys(config)
    _check_all_keys(config)
    step_size = rl.prompts_per_step * rl.sampling.n_samples_per_prompt
    update_size, micro_batch_size = _pop_batch_sizes(
        config, step_size, world_size, rl.algorithm.updates
    )
    config.setdefault("zero_optimization", {"stage": DEFAULT_STAGE})
    _resolve_precision(config, device)
    _keep_safeguards(config)
    total_updates = _count_updates(rl, step_size, update_size, epoch_rows)
    has_own_lr = get_params(config.get("optimizer")).get("lr", "auto") != "auto"
    fill_auto_values(config, hidden_size, total_updates)
    resolve_optimizer(config, device)
    if "scheduler" in config:
        resolve_scheduler(config, has_own_lr)
    _check_with_deepspeed(config)
    for name in "tensorboard", "wandb":
        if config.get(name, {}).get("enabled"):
            import_extra(name, name, f"The block {name!r}")
    return _EngineSettings(config, update_size, micro_batch_size)


def _count_updates(rl: Settings, step_size: int, update_size: int, epoch_rows: int | None) -> int:
    """Returns the number of optimizer steps in the whole run."""
    mini_batches = rl.steps * step_size // update_size
    if epoch_rows:
        steps_per_epoch = math.ceil(epoch_rows / step_size)
        missing_per_epoch = (steps_per_epoch * step_size - epoch_rows) // update_size
        mini_batches -= rl.steps // steps_per_epoch * missing_per_epoch
    return mini_batches * rl.algorithm.epochs


def _normalize_keys(config: dict[str, Any]) -> None:
    """Removes the blocks that are switched off, and rewrites older spellings."""
    config.pop("$schema", None)
    # DeepSpeed-Chat's block would start DeepSpeed's own hybrid engine, beside ours.
    config.pop("hybrid_engine", None)
    for key in config.keys() & UNSUPPORTED_KEYS:
        if isinstance(config[key], dict) and config[key].get("enabled") in (False, "auto"):
            del config[key]
    if config.get("sparse_gradients") is False:
        del config["sparse_gradients"]
    if isinstance(config.get("zero_optimization"), bool):
        config["zero_optimization"] = {"stage": int(config["zero_optimization"])}
    if "bfloat16" in config:
        if config.get("bf16", config["bfloat16"]) != config["bfloat16"]:
            raise InputError("bf16 and bfloat16 are one block, and they differ. Remove bfloat16.")
        config["bf16"] = config.pop("bfloat16")


def _check_all_keys(config: dict[str, Any]) -> None:
    for key in UNSUPPORTED_KEYS:
        if key in config:
            raise InputError(
                f"DeepSpeed's {key!r} does not work with this trainer. Remove it from the config."
            )
    check_keys(config, sorted(KNOWN_KEYS), "")
    for name in *BLOCK_MODELS, "optimizer", "scheduler", "data_types", *MONITOR_BLOCKS:
        if not isinstance(config.get(name, {}), dict):
            raise InputError(f"{name} must be a block, {{...}}; got {config[name]!r}.")
    for name, model in BLOCK_MODELS.items():
        _check_block_keys(config.get(name, {}), model, f"{name}.")
    check_keys(config.get("data_types", {}), DATA_TYPE_KEYS, "data_types.")


def _check_block_keys(block: dict[str, Any], model: type[pydantic.BaseModel], prefix: str) -> None:
    """Checks the keys of a block, and of the blocks within it, against DeepSpeed's model of it."""
    fields = {}
    for name, field in model.model_fields.items():
        fields[name] = field
        if field.alias:
            fields[field.alias] = field
    check_keys(block, fields, prefix)
    for key, value in block.items():
        if not isinstance(value, dict):
            continue
        annotation: Any = fields[key].annotation
        for member in annotation, *typing.get_args(annotation):
            if hasattr(member, "model_fields"):
                _check_block_keys(value, member, f"{prefix}{key}.")


def _pop_batch_key(config: dict[str, Any], key: str) -> int | None:
    value = config.pop(key, "auto")
    if value == "auto":
        return None
    if type(value) is not int or value < 1:
        raise InputError(f'{key} must be a whole number above 0, or "auto"; got {value!r}.')
    return value


def _pop_batch_sizes(
    config: dict[str, Any], step_size: int, world_size: int, updates: int
) -> tuple[int, int | None]:
    """Removes the batch keys, and returns the sizes of an update and of a micro-batch.

    A step has `step_size` sequences, and `updates` is `rl.algorithm.updates`.
    """
    update_size = _pop_batch_key(config, "train_batch_size")
    micro_batch_size = _pop_batch_key(config, "train_micro_batch_size_per_gpu")
    accumulation_steps = _pop_batch_key(config, "gradient_accumulation_steps")

    factors = ""
    if micro_batch_size and accumulation_steps:
        product = micro_batch_size * accumulation_steps * world_size
        factors = f"{micro_batch_size} x {accumulation_steps} x {world_size} = "
        if update_size not in (None, product):
            raise InputError(
                f"train_batch_size is {update_size}, but train_micro_batch_size_per_gpu x "
                f"gradient_accumulation_steps x ranks is {factors}{product}. "
                'Set one of them to "auto".'
            )
        update_size = product
    if update_size is None:
        update_size = max(1, step_size // updates)

    if updates > 1 and update_size * updates != step_size:
        raise InputError(
            f"rl.algorithm.updates x train_batch_size is {updates} x {update_size}, and a step has "
            f"{step_size} sequences. Choose a number of updates that divides them, "
            'and leave the batch keys at "auto".'
        )
    quotient, remainder = divmod(step_size, update_size)
    if remainder:
        raise InputError(
            f"An update of {factors}{update_size} sequences (train_batch_size) does not divide a "
            f"step's {step_size} (rl.prompts_per_step x rl.sampling.n_samples_per_prompt): "
            f"{step_size} = {quotient} x {update_size} + {remainder}. "
            'Change one, or set the batch keys to "auto".'
        )
    if accumulation_steps and not micro_batch_size:
        micro_batch_size = -(-update_size // (accumulation_steps * world_size))
    return update_size, micro_batch_size


def _resolve_precision(config: dict[str, Any], device: torch.device) -> None:
    bf16 = config.setdefault("bf16", {})
    fp16 = config.setdefault("fp16", {})
    # A model's inputs are rows of tokens. DeepSpeed fails at casting them, even with fp16 off.
    fp16.pop("auto_cast", None)
    if fp16.get("enabled", "auto") == "auto":
        fp16["enabled"] = False
    bf16.setdefault("enabled", False)
    if bf16["enabled"] == "auto":
        bf16["enabled"] = is_bf16_gpu(device) and not fp16["enabled"]
    for name in "bf16", "fp16":
        enabled = config[name]["enabled"]
        if not isinstance(enabled, bool):
            raise InputError(f'{name}.enabled must be true, false or "auto"; got {enabled!r}.')
    # Stage 0 cannot accumulate gradients in fp32.
    if bf16["enabled"] and config["zero_optimization"].get("stage") in (1, 2, 3):
        data_types = config.setdefault("data_types", {})
        data_types.setdefault("grad_accum_dtype", "fp32")


def _keep_safeguards(config: dict[str, Any]) -> None:
    """Removes the keys that would change our checkpoints, or let a bad gradient through."""
    if config.pop("checkpoint", None):
        warn_once(
            "DeepSpeed's own checkpoint block has no effect. Checkpoints follow rl.checkpoint."
        )
    for block, key in ("bf16", "check_grad_overflow"), ("zero_optimization", "compute_grad_norm"):
        if config[block].pop(key, True) is False:
            warn_once(
                f"{block}.{key} stays on: "
                "it keeps a gradient that is not finite out of the weights."
            )


def _check_with_deepspeed(config: dict[str, Any]) -> None:
    try:
        DeepSpeedConfig(copy.deepcopy(config) | {"train_micro_batch_size_per_gpu": 1})
    except pydantic.ValidationError as errors:
        error = errors.errors()[0]
        key = ".".join(map(str, error["loc"]))
        raise InputError(
            f"DeepSpeed refuses {key} = {error['input']!r:.80}: {error['msg']}."
        ) from None
    except (AssertionError, DeepSpeedConfigError, TypeError, ValueError) as error:
        raise InputError(f"DeepSpeed refuses the config: {first_line(error)}") from None
    if type(config.get("gradient_clipping", 1)) not in (int, float):
        raise InputError(
            f"gradient_clipping must be a number; got {config['gradient_clipping']!r}."
        )
