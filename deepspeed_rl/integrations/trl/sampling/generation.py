"""The fields for prompts and sampling."""

from dataclasses import dataclass
from typing import Any, ClassVar, cast

from deepspeed_rl.errors import warn_once
from deepspeed_rl.integrations.trl.configs.base_config import BaseConfig
from deepspeed_rl.integrations.trl.configs.fields import (
    FieldGroups,
    option,
    unsupported_value_error,
)
from deepspeed_rl.integrations.trl.configs.former_arguments import read_former_argument
from deepspeed_rl.integrations.trl.configs.schedule import Schedule
from deepspeed_rl.integrations.trl.sampling.generation_settings import convert_arguments

_IGNORED = "There is no vLLM here, so this is ignored."


@dataclass
class GenerationFields(BaseConfig):
    """These decide the prompts and the samples, in every config whose trainer generates."""

    field_groups: ClassVar[FieldGroups] = FieldGroups(
        used=(
            "max_completion_length",
            "temperature",
            "top_p",
            "top_k",
            "min_p",
            "repetition_penalty",
            "chat_template_kwargs",
            "use_vllm",
            "vllm_max_model_length",
            "generation_kwargs",
            "remove_unused_columns",
        ),
        refused=("vllm_structured_outputs_regex",),
        without_effect=(
            "ds3_gather_for_generation",
            "cache_implementation",
            "vllm_mode",
            "vllm_model_impl",
            "vllm_enable_sleep_mode",
            "vllm_server_base_url",
            "vllm_server_host",
            "vllm_server_port",
            "vllm_server_timeout",
            "vllm_group_port",
            "vllm_gpu_memory_utilization",
            "vllm_tensor_parallel_size",
            "log_completions",
            "num_completions_to_print",
            "log_unique_prompts",
        ),
    )
    _VALID_DICT_FIELDS = [  # noqa: RUF012
        *BaseConfig._VALID_DICT_FIELDS,
        "model_init_kwargs",
        "generation_kwargs",
        "chat_template_kwargs",
    ]

    remove_unused_columns: bool | None = option(False, "Hide the other columns from the rewards.")
    max_completion_length: int | None = option(512, "The most tokens of a completion.")
    temperature: float = option(1.0, "The logits are divided by this.")
    top_p: float = option(1.0, "Sample from the likeliest tokens with this much probability.")
    top_k: int = option(0, "Sample from this many of the likeliest tokens. 0 means all.")
    min_p: float | None = option(None, "Drop tokens below this share of the top probability.")
    generation_kwargs: dict | str | None = option(None, "Further settings of sampling.")
    chat_template_kwargs: dict | str | None = option(None, "Arguments of the chat template.")
    repetition_penalty: float = option(1.0, "Above 1, repeated tokens become less likely.")

    ds3_gather_for_generation: bool = option(True, "Ignored: the weights are always gathered.")
    cache_implementation: str | None = option(None, "Ignored: the engine has its own cache.")
    use_vllm: bool = option(False, "Our own engine samples either way.")
    vllm_structured_outputs_regex: str | None = option(None, "Not supported.")
    vllm_mode: str = option("colocate", _IGNORED)
    vllm_model_impl: str = option("vllm", _IGNORED)
    vllm_enable_sleep_mode: bool = option(False, _IGNORED)
    vllm_server_base_url: str | None = option(None, _IGNORED)
    vllm_server_host: str = option("0.0.0.0", _IGNORED)
    vllm_server_port: int = option(8000, _IGNORED)
    vllm_server_timeout: float = option(240.0, _IGNORED)
    vllm_group_port: int = option(51216, _IGNORED)
    vllm_gpu_memory_utilization: float = option(0.3, _IGNORED)
    vllm_max_model_length: int | None = option(None, "The default of max_completion_length.")
    vllm_tensor_parallel_size: int = option(1, _IGNORED)

    log_completions: bool = option(False, "Ignored: samples.jsonl has the completions.")
    num_completions_to_print: int | None = option(None, "Ignored.")
    log_unique_prompts: bool = option(False, "Ignored.")

    def collect_generation_arguments(self) -> dict[str, Any]:
        """Returns the arguments that TRL would give `generate`, or vLLM's sampling."""
        arguments = {
            "max_tokens" if self.use_vllm else "max_new_tokens": self.max_completion_length,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": self.top_k,
            "min_p": self.min_p,
            "repetition_penalty": self.repetition_penalty,
        }
        return arguments | dict(cast(dict, self.generation_kwargs or {}))

    def convert_job(self, schedule: Schedule, world_size: int) -> dict[str, Any]:
        arguments = self.collect_generation_arguments()
        if arguments["temperature"] != self.temperature:
            advice = (
                "TRL would sample at that temperature and train at the config's. Set only that."
            )
            raise unsupported_value_error(self, "generation_kwargs", advice)
        origin = f"{type(self).__name__}'s generation_kwargs"
        sampling = convert_arguments(arguments, self.use_vllm, origin)
        if self.use_vllm:
            self._announce_vllm_differences(sampling)
        elif sampling.get("repetition_penalty", 1) != 1:
            warn_once(
                "repetition_penalty applies to the tokens of the prompt and the completion. TRL "
                "also applies it to the padding token, which may be EOS, in a padded prompt."
            )
        if self.log_completions:
            warn_once(
                "log_completions prints no table, and sends none to a logger or to completions/. "
                "samples.jsonl has rl.logged_groups groups of each step, with log_extra's columns."
            )
        data = {
            "chat_template_args": self.chat_template_kwargs,
            "max_prompt_tokens": read_former_argument(self, "max_prompt_length"),
        }
        return {
            "reward_workers": 0,
            "sampling": sampling,
            "data": {key: value for key, value in data.items() if value is not None},
        }

    def _announce_vllm_differences(self, sampling: dict[str, Any]) -> None:
        warn_once(
            "There is no vLLM here, so our own engine samples, and the settings of vLLM's server "
            "and memory are ignored."
        )
        if sampling.get("top_p", 1) < 1 or sampling.get("top_k", 0) > 0 or sampling.get("min_p"):
            warn_once(
                "min_p applies after top_k and top_p, and log-probabilities are those of the whole "
                "vocabulary, as in TRL without use_vllm."
            )
        if self.vllm_max_model_length:
            warn_once(
                "vllm_max_model_length does not shorten a completion. max_completion_length and "
                "the model's context do."
            )
        if sampling.get("stop"):
            warn_once(
                "A completion that ends at a stop string counts as finished here. TRL counts it as "
                "truncated."
            )
