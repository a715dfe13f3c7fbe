"""Everything that can be checked before weights are loaded: the config, the model's limits, the data and the reward."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from ..config import Config
from ..data import load_tasks
from ..errors import InputError
from ..experience import Task
from ..model.limits import ModelLimits
from ..model.loading import load_config, load_tokenizer
from ..model.twin import language_model
from ..model.vocabulary import Vocabulary
from ..plugins import find_file
from ..rewards.scorers import build_scorer
from ..rollout.factory import engine_class
from . import deepspeed_config, ranks

Data = str | os.PathLike[str] | Iterable[Mapping[str, Any]]

SHOWN_TASKS = 3


class Job:
    def __init__(
        self, config: Config, model: Any, tokenizer: Any, data: Data | None, eval_data: Data | None,
        reward: str | Callable[..., Any] | None,
    ) -> None:  # fmt: skip
        self.config, self.device = config, ranks.local_device()
        rl = config.rl
        sequences = rl.prompts_per_step * rl.sampling.n_samples_per_prompt
        self.deepspeed, self.batching = deepspeed_config.resolve(
            config.deepspeed, sequences, ranks.world_size(), self.device
        )
        self.engine_class = engine_class(rl.rollout, config.folder)

        model = rl.model if model is None else model
        if model is None:
            raise InputError("rl.model is missing. Set it to a model's folder, or its name on the Hugging Face Hub.")
        if isinstance(model, str | os.PathLike):
            beside_config = config.folder / model
            self.model = str(beside_config if beside_config.is_dir() and not Path(model).is_dir() else model)
            model_config = load_config(self.model)
        else:
            self.model, model_config = model, language_model(model).config
        self.model_name = self.model if isinstance(self.model, str) else model_config.name_or_path
        if tokenizer is None and not self.model_name:
            raise InputError("The model does not say where its tokenizer is. Pass Trainer(..., tokenizer=...).")
        self.tokenizer = load_tokenizer(self.model_name) if tokenizer is None else tokenizer
        self.vocabulary, self.limits = Vocabulary(self.tokenizer), ModelLimits.of(model_config, self.tokenizer)

        self.reward = rl.reward if reward is None else reward
        self.scorer = build_scorer(self.reward, self.vocabulary, self.device, config.folder, rl.steps)
        if data is None and rl.data.train is None:
            raise InputError('rl.data.train is missing. Set it to a JSON Lines file with a "prompt" in each row.')
        self.tasks = self._load(rl.data.train if data is None else data, "rl.data.train", "data")
        self.eval_tasks = self._load(rl.data.eval if eval_data is None else eval_data, "rl.data.eval", "eval_data")

    def _load(self, data: Data | None, key: str, name: str) -> list[Task]:
        if data is None:
            return []
        rl = self.config.rl
        rows = find_file(os.fspath(data), self.config.folder, key) if isinstance(data, str | os.PathLike) else data
        tasks = load_tasks(rows, name, rl.data, self.tokenizer, self.limits, rl.sampling.max_new_tokens)
        self.scorer.check(tasks, rl.data.answer_key)
        longest = max(tasks, key=lambda task: len(task.prompt_ids))
        needed = len(longest.prompt_ids) + rl.sampling.max_new_tokens - 1
        if needed > (rl.rollout.kv_cache_tokens or needed):
            raise InputError(f"{longest.source} needs {needed} tokens of KV cache. Raise rl.rollout.kv_cache_tokens.")
        return tasks

    def resolved_config(self) -> dict[str, Any]:
        """With every default filled in; it can be run again."""
        batch_keys = {key: self.config.deepspeed.get(key, "auto") for key in deepspeed_config.BATCH_KEYS}
        reward = self.reward if isinstance(self.reward, str) else getattr(self.reward, "__name__", repr(self.reward))
        rl = dataclasses.asdict(self.config.rl) | {"model": self.model_name, "reward": reward}
        return self.deepspeed | batch_keys | {"rl": rl}

    def describe(self) -> str:
        """Users' text is shown escaped, so it cannot steer the terminal."""
        data, lengths = self.config.rl.data, [len(task.prompt_ids) for task in self.tasks]
        has_answers = any(data.answer_key in task.columns for task in self.tasks)
        lines = [
            f"model:   {self.model_name}, {str(deepspeed_config.dtype_of(self.deepspeed)).removeprefix('torch.')}, "
            f"ZeRO stage {self.deepspeed['zero_optimization'].get('stage', 0)}, on {self.device.type}",
            f"rows:    {len(self.tasks)} for training, {len(self.eval_tasks)} for evaluation",
            f"columns: prompt {data.prompt_key!r}, answer {repr(data.answer_key) if has_answers else 'none'}",
            f"prompts: {min(lengths)} to {max(lengths)} tokens",
            f"reward:  {self.resolved_config()['rl']['reward']}",
        ]
        for task in self.tasks[:SHOWN_TASKS]:
            prompt = self.vocabulary.text(task.prompt_ids, special_tokens=True)
            lines += ["", task.source, f"  prompt: {prompt!r}", f"  answer: {task.answer!r}"]
        return "\n".join(lines)
