"""The part of an online trainer that concerns prompts, tools and rewards."""

import functools
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from torch.utils.data import IterableDataset
from transformers import GenerationConfig

from deepspeed_rl.errors import InputError, warn_once
from deepspeed_rl.integrations.trl.base_trainer import BaseTrainer, EvalData
from deepspeed_rl.integrations.trl.model.loading import get_tokenizer
from deepspeed_rl.integrations.trl.online.online_config import OnlineConfig
from deepspeed_rl.integrations.trl.sampling.conventions import (
    RewardFunc,
    RewardFuncs,
    TrlConventions,
)
from deepspeed_rl.model.inference_model import find_language_model
from deepspeed_rl.model.io.tower import has_trainable_tower
from deepspeed_rl.model.limits import get_context_length
from deepspeed_rl.workflows.workflow import UserValue


class SamplingTrainer(BaseTrainer):
    """A subclass's constructor calls `_init_sampling`.

    Attributes:
        reward_func_names: TRL's name of each of `reward_funcs`.
    """

    args: OnlineConfig
    needs_rewards: ClassVar[bool] = True

    def _init_sampling(
        self,
        reward_funcs: RewardFunc | Sequence[RewardFunc] | None,
        reward_processing_classes: UserValue,
        tools: Sequence[Callable[..., UserValue]] | None = None,
        environment_factory: UserValue = None,
    ) -> None:
        self._reward_funcs = RewardFuncs(reward_funcs, reward_processing_classes, self.args)
        own_reward = self.args.get_rl_block().get("reward")
        if own_reward and self._reward_funcs:
            raise InputError(
                "rl.reward and reward_funcs are both set. Put all rewards into one of them. "
                'In rl.reward, a function is "file.py:function".'
            )
        if self.needs_rewards and not (self._reward_funcs or own_reward or environment_factory):
            raise InputError("Pass reward_funcs, or to GRPOTrainer an environment_factory.")
        self.reward_func_names = self._reward_funcs.names
        self._tools = list(tools or ())
        self._environment_factory = environment_factory
        # This refuses early what the model's generation_config asks for and we lack.
        self._build_rl_defaults()

    @property
    def reward_funcs(self) -> tuple[RewardFunc, ...]:
        warn_once("Unlike TRL's, trainer.reward_funcs is a tuple: only the constructor sets it.")
        return tuple(self._reward_funcs)

    @functools.cached_property
    def generation_config(self) -> GenerationConfig:
        """For a script's own calls of `generate`. As in TRL, there is none with `use_vllm`."""
        if self.args.use_vllm:
            raise AttributeError
        warn_once(
            "Unlike in TRL, a change to trainer.generation_config does not reach training. "
            "Set the config's temperature, top_p or generation_kwargs."
        )
        tokenizer = get_tokenizer(self.processing_class)
        arguments = {
            "do_sample": True,
            "pad_token_id": tokenizer.pad_token_id,
            "eos_token_id": tokenizer.eos_token_id,
        }
        return GenerationConfig(**arguments | self.args.collect_generation_arguments())

    def _find_context(self) -> int:
        """Returns the most tokens that a prompt and its completion may have."""
        return get_context_length(self.model_config)

    def _build_conventions(self) -> TrlConventions:
        return TrlConventions(
            self.args,
            self.processing_class,
            self.model_config,
            self._find_context(),
            self._reward_funcs,
            lambda: self.state,
            self._tools,
            self._environment_factory,
            self.needs_rewards,
        )

    def _build_rl_defaults(self) -> dict[str, Any]:
        conventions = self._build_conventions()
        rl = conventions.build_rl_defaults(self._load_generation_config(), self.train_dataset)
        # With `lora` in `rl`, the adapter does not exist yet, and our own default applies.
        if rl.get("images") and "lora" not in self.args.get_rl_block():
            # TRL trains whatever part of a vision tower is not frozen.
            rl["train_tower"] = has_trainable_tower(find_language_model(self.model))
        # TRL normalizes over the whole vocabulary, whatever its sampler's filters.
        return rl | {"algorithm": rl.get("algorithm", {}) | {"sampling_mask": False}}

    def _build_objects(self, eval_dataset: EvalData | None) -> dict[str, Any]:
        conventions = self._build_conventions()
        eval_sets = eval_dataset.values() if isinstance(eval_dataset, Mapping) else [eval_dataset]
        if any(isinstance(each, IterableDataset) for each in eval_sets):
            warn_once(
                "An evaluation shuffles a stream in another order than TRL's, so a reward that "
                "compares across a batch's groups may differ."
            )
        return {
            "data": self.train_dataset,
            "eval_data": eval_dataset,
            "reward": conventions.rewards or None,
            "tools": self._tools or None,
            "env": self._environment_factory,
            "conventions": conventions,
        }

    def _rename_rewards(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Gives `rewards/<label>/...` TRL's names. Functions of one name share their metrics."""
        names = self._reward_funcs.map_labels()
        values = defaultdict(list)
        for key, value in metrics.items():
            label, _, statistic = key.removeprefix("rewards/").rpartition("/")
            if key.startswith("rewards/") and label in names:
                key = f"rewards/{names[label]}/{statistic}"
            values[key].append(value)
        return {key: statistics.fmean(each) for key, each in values.items()}

    def _convert_tool_metrics(self, metrics: Mapping[str, float]) -> dict[str, float]:
        own = {name.partition("/")[2]: value for name, value in metrics.items()}
        calls = own.get("tool_calls")
        if calls is None:
            return {}
        failures = own["tool_errors"] / calls if calls else 0.0
        return {"tools/call_frequency": calls, "tools/failure_frequency": failures}

    def _load_generation_config(self) -> GenerationConfig:
        loader = self._held.loader
        if self._held.loaded is not None or loader is None:
            return self.model.generation_config
        try:
            return GenerationConfig.from_pretrained(loader.name, **loader.location)
        except OSError:
            return GenerationConfig.from_model_config(self.model_config)
