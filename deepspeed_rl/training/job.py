"""Everything that can be checked before weights are loaded: the config, the model's limits, the data and the reward."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Iterator
from typing import Any

from ..config import Config
from ..data.columns import dotted
from ..errors import InputError, suggest, warn_once
from ..experience import Task
from ..model.limits import ModelLimits
from ..model.loading import load_config, load_tokenizer
from ..model.lora import adapter_fingerprint, adapter_hash, check_adapter
from ..model.twin import language_model
from ..model.vocabulary import Vocabulary
from ..output import identity
from ..output.folder import RunFolder
from ..output.monitors import check_monitors
from ..plugins import api_key, model_path
from ..rewards.reward import RewardContext, entries_of, name_of
from ..rollout.factory import engine_class
from ..rollout.stub import StubRollout
from ..seeds import derive_seed
from ..workflows.environment import EnvWorkflow
from ..workflows.ray_runners import import_ray
from ..workflows.runner import WorkflowRunner
from ..workflows.tools import ToolUse
from . import deepspeed_config, ranks
from .algorithm import Algorithm
from .sources import Context, Given, Source, build_sources

SHOWN_TASKS = 3


class Job:
    def __init__(self, config: Config, model: Any, tokenizer: Any, given: Given) -> None:
        self.config, self.device = config, ranks.local_device()
        rl = config.rl
        self.algorithm, self.rollout_config = Algorithm(rl, config.folder), dataclasses.replace(rl.rollout)
        self.engine_class = engine_class(rl.rollout, config.folder)

        model = rl.model if model is None else model
        if model is None:
            raise InputError("rl.model is missing. Set it to a model's folder, or its name on the Hugging Face Hub.")
        if isinstance(model, str | os.PathLike):
            self.model = self.model_path(model)
            model_config = load_config(self.model)
        else:
            self.model, model_config = model, language_model(model).config
        self.model_name = self.model if isinstance(self.model, str) else model_config.name_or_path
        if tokenizer is None and not self.model_name:
            raise InputError("The model does not say where its tokenizer is. Pass Trainer(..., tokenizer=...).")
        self.tokenizer = load_tokenizer(self.model_name) if tokenizer is None else tokenizer
        self.vocabulary, self.limits = Vocabulary(self.tokenizer), ModelLimits.of(model_config, self.tokenizer)

        self._hidden_size = getattr(model_config.get_text_config(), "hidden_size", 1024)
        self.deepspeed, self.batching = self._resolve(config.deepspeed)
        self.critic_deepspeed = self._critic_config()
        self.precision = str(deepspeed_config.dtype_of(self.deepspeed)).removeprefix("torch.")
        self.stage = self.deepspeed["zero_optimization"].get("stage", 0)
        is_asked = rl.activation_checkpointing
        self.is_checkpointed = "activation_checkpointing" in self.deepspeed if is_asked is None else is_asked
        check_monitors(self.deepspeed)

        for key, name in ("teacher", rl.algorithm.teacher), ("critic.model", rl.algorithm.critic.model):
            if name:
                self._check_companion(f"rl.algorithm.{key}", self.model_path(name))
        if rl.lora:
            check_adapter(rl.lora.adapter and self.model_path(rl.lora.adapter))

        rewards = RewardContext(
            self.vocabulary, self.device, config.folder, rl.steps, rl.sampling.max_new_tokens, rl.reward_workers,
            rl.reward_timeout, rl.reward_timeout_score, rl.strict_load,
        )  # fmt: skip
        self.sources = build_sources(
            given, Context(rl, config.folder, self.vocabulary, self.limits, rewards, self._earlier_settings())
        )
        self.evaluates = any(source.eval_sets for source in self.sources)
        self._check_pass_rule()
        self.longest_prompt = max((source.table.longest for source in self.sources if source.table), default=0)
        for settings in rl.auxiliary_models.values():
            api_key(settings.api_key_env, settings.base_url) if settings.base_url else load_config(
                self.model_path(settings.model)
            )
        if rl.ray:
            import_ray(rl.ray.address)

    def _resolve(self, config: dict[str, Any]) -> tuple[dict[str, Any], deepspeed_config.Batching]:
        rl, algorithm = self.config.rl, self.config.rl.algorithm
        run = deepspeed_config.Run(
            rl.prompts_per_step * rl.sampling.n_samples_per_prompt, ranks.world_size(), self.device, algorithm.updates,
            rl.steps * algorithm.epochs, self._hidden_size,
        )  # fmt: skip
        return deepspeed_config.resolve(config, run)

    def _critic_config(self) -> dict[str, Any]:
        critic = self.config.rl.algorithm.critic
        config = {key: value for key, value in self.config.deepspeed.items() if key != "scheduler"}
        config |= {"optimizer": critic.optimizer} | ({"scheduler": critic.scheduler} if critic.scheduler else {})
        try:
            return self._resolve(config)[0]
        except InputError as error:
            raise InputError(f"In rl.algorithm.critic: {error}") from None

    def _check_companion(self, key: str, name: str) -> None:
        """A model that reads the policy's tokens."""
        limits, theirs = ModelLimits.of(load_config(name), None), load_tokenizer(name).get_vocab()
        differing = [text for text, index in self.tokenizer.get_vocab().items() if theirs.get(text) != index]
        if differing or limits.vocab_size < self.limits.vocab_size:
            what = f"{differing[0]!r} has another id" if differing else f"it has only {limits.vocab_size} ids"
            raise InputError(
                f"{key}: {name!r} has another vocabulary than the policy: {what}. Choose one of its family."
            )
        self.limits = self.limits._replace(context=min(self.limits.context, limits.context))

    def model_path(self, name: str | os.PathLike[str]) -> str:
        return model_path(name, self.config.folder)

    def check_trainable(self) -> None:
        for source in self.sources:
            source.check_trainable()

    def run_folder(self) -> RunFolder:
        rl = self.config.rl
        metric = f"eval/reward/{rl.eval.pass_on or ''}".rstrip("/") if self.evaluates else "reward/mean"
        return RunFolder(rl.output_dir, rl.checkpoint, metric)

    def _earlier_settings(self) -> dict[str, Any]:
        """Of the run that the folder holds, if it has trained."""
        folder = RunFolder(self.config.rl.output_dir, self.config.rl.checkpoint, "")
        has_trained = folder.checkpoints.steps() or folder.final.exists()
        return ((has_trained and folder.record()) or {}).get("settings", {})

    def _check_pass_rule(self) -> None:
        settings = self.config.rl.eval
        rewards = [source.reward.weights for source in self.sources if source.reward and source.eval_sets]
        labels = [label for weights in rewards for label in weights]
        if settings.pass_on and self.evaluates and settings.pass_on not in labels:
            raise InputError(
                f"rl.eval.pass_on: there is no reward {settings.pass_on!r}. {suggest(settings.pass_on, labels)}"
            )
        for weights in rewards:
            if settings.pass_on not in weights and sum(weight != 0 for weight in weights.values()) > 1:
                warn_once(
                    f"Evaluation adds up {', '.join(weights)}, so a wrong answer may pass or a right one fail, and the "
                    "sum marks the best checkpoint. Name the reward that counts in rl.eval.pass_on."
                )

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        """The resolved settings by dotted key, and what stands for the files that they name."""
        rl, resolved = self.config.rl, self.resolved_config()
        blocks = resolved["rl"]["sources"] or [resolved["rl"]]
        keys = [f"rl.sources.{index}.reward" for index in range(len(rl.sources))] or ["rl.reward"]
        known = dict(identity.flatten(resolved | {"rl": rl}, ""))
        for key, block in zip(keys, blocks, strict=True):
            known |= identity.flatten(block["reward"], key)
        model = os.path.realpath(self.model_name) if os.path.isdir(self.model_name) else self.model_name
        known |= {"rl.model": model, "precision": self.precision, "zero_optimization.stage": self.stage}
        known["rl.model's chat template"] = f"{derive_seed(str(self.tokenizer.chat_template)):016x}"
        known["the starting adapter"] = rl.lora and rl.lora.adapter and adapter_hash(self.model_path(rl.lora.adapter))
        if not isinstance(self.model, str) and not rl.lora and rl.algorithm.kl_coef:  # it is part of the reference
            known["rl.lora.given"] = adapter_fingerprint(language_model(self.model))
        for source in self.sources:
            name = source.title
            known[f"the rows of {name}"] = source.table and source.table.fingerprint()
            for column, text in source.table.other_fingerprints().items() if source.table else ():
                known[f"rl.data: the hash of the column {column!r} of {name}"] = text
            known[f"the rewards of {name}"] = source.reward and list(source.reward.weights)
        return known

    def resolved_config(self) -> dict[str, Any]:
        """With every default filled in; it can be run again."""
        batch_keys = {key: self.config.deepspeed.get(key, "auto") for key in deepspeed_config.BATCH_KEYS}
        rl: dict[str, Any] = dataclasses.asdict(self.config.rl) | {"model": self.model_name}
        for block, source in zip(rl["sources"] or [rl], self.sources, strict=True):
            entries = entries_of(source.reward_spec) if source.reward else []
            block["reward"] = [vars(entry) | {"name": _import_path(entry.name)} for entry in entries] or None
        return self.deepspeed | batch_keys | {"rl": rl}

    def describe(self, examples: int = SHOWN_TASKS) -> str:
        """Users' text is shown escaped, so it cannot steer the terminal."""
        head = f"model:    {self.model_name}, {self.precision}, ZeRO stage {self.stage}, on {self.device.type}"
        return "\n".join([head, *(line for source in self.sources for line in self._describe(source, examples))])

    def _describe(self, source: Source, examples: int) -> Iterator[str]:
        table, workflow = source.table, source.workflow
        if source.name:
            yield f"\nsource:   {source.name!r}, weight {source.weight:g}"
        if isinstance(workflow, EnvWorkflow):
            yield f"env:      {workflow.settings.id!r}, at most {workflow.settings.max_turns} turns"
            yield from (
                f"\n  prompt: {prompt!r}" for prompt in (self._first_prompts(workflow, examples) if examples else ())
            )
            return
        if isinstance(workflow, ToolUse):
            yield f"tools:    {', '.join(workflow.tools)}"
        elif workflow:
            yield f"workflow: {name_of(workflow)}"
        terms = [f"{weight:g} x {label}" for label, weight in source.reward.weights.items()] if source.reward else []
        yield f"reward:   {' + '.join(terms).removeprefix('1 x ') or 'none is set'}{source.reward_note}"
        if source.lacks_data:
            yield f"rows:     none for training, {sum(map(len, source.eval_sets.values()))} for evaluation"
        if not table:
            return
        skipped = len(table.overlong) + source.too_long_to_evaluate
        held_out = sum(map(len, source.eval_sets.values()))
        counts = f"{len(table) - len(table.overlong)} for training, {held_out} for evaluation"
        yield f"rows:     {counts}" + f", {skipped} skipped as too long" * bool(skipped)
        prompt, answer = (repr(dotted(path)) if path else "none" for path in (table.prompt_path, table.answer_path))
        yield f"columns:  prompt {prompt}, answer {answer}"
        yield f"prompts:  up to {table.longest} tokens"
        for task in itertools.islice(filter(None, map(table.get, range(len(table)))), examples):
            prompt = self.vocabulary.text(task.prompt_ids, special_tokens=True)
            yield f"\n{task.source}\n  prompt: {prompt!r}\n  answer: {task.answer!r}"

    def _first_prompts(self, workflow: EnvWorkflow, count: int) -> Iterator[str]:
        """Plays a few episodes with empty replies."""
        with WorkflowRunner(StubRollout(None, self.tokenizer, replies=""), timeout=self.config.rl.timeout) as runner:
            for status, experiences in runner.run_tasks(Task(workflow=workflow, task_id=i) for i in range(count)):
                if not status.ok:
                    raise InputError(f"The environment fails on an empty reply: {status.message!r}")
                yield self.vocabulary.text(experiences[0].prompt_ids, special_tokens=True)


def _import_path(reward: Any) -> str:
    """Not the bare name, which might be a built-in's."""
    return reward if isinstance(reward, str) else f"{getattr(reward, '__module__', '__main__')}:{name_of(reward)}"
