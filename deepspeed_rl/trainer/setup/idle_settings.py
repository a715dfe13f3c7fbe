"""Refuses each setting that the user has chosen and that would have no effect in this run.

A setting that affects only speed or memory is never refused here, so that one config can serve
several kinds of run and machine. tests/config/test_every_setting.py tries every key against this.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from deepspeed_rl.algorithms.advantages import ADVANTAGES
from deepspeed_rl.algorithms.losses import LOSSES
from deepspeed_rl.config.algorithm import PRESET_KEYS, PRESETS, get_preset_value
from deepspeed_rl.config.reading import Config
from deepspeed_rl.config.settings import Settings
from deepspeed_rl.data.columns import normalize_name
from deepspeed_rl.data.locate import SUFFIXES
from deepspeed_rl.data.tasks import TaskTable
from deepspeed_rl.errors import InputError, warn_once
from deepspeed_rl.rewards.functions import FunctionScorer
from deepspeed_rl.rewards.kernel_scorer import KernelScorer
from deepspeed_rl.rewards.reward import collect_scorers
from deepspeed_rl.tokenization.chat_template import BUILTIN_OPTIONS
from deepspeed_rl.types import Task
from deepspeed_rl.workflows.sources import Source, UserObjects
from deepspeed_rl.workflows.workflow import BuiltinWorkflow, Environment

# This many rows of a table are looked at, to see whether any has the form that a setting needs.
MAX_INSPECTED_ROWS = 2000

_SAMPLER_KEYS = "temperature top_p top_k min_p min_new_tokens stop"
_IMAGE_KEYS = "max_pixels image_urls processor_args"


class IdleKeys(NamedTuple):
    """Keys that have no effect in a run.

    Attributes:
        block: Their block's dotted key.
        names: Their names, with spaces between them. A block's name stands for all keys within it.
        reason: It follows "has no effect", and may go on with advice.
    """

    block: str
    names: str
    reason: str

    def covers(self, key: str) -> bool:
        return any(f"{key}.".startswith(f"{self.block}.{name}.") for name in self.names.split())


class RunFeatures(NamedTuple):
    """What decides, beside the settings, which of them a run uses."""

    sources: Sequence[Source]
    objects: UserObjects
    tokenizer: PreTrainedTokenizerBase
    has_images: bool
    has_pass_rates: bool


def find_idle_settings(config: Config, run: RunFeatures) -> dict[str, str]:
    """Returns a message for each chosen key that has no effect."""
    rl = config.rl
    rules = [
        *_find_in_algorithm(rl, run),
        *_find_in_sampling(rl, run),
        *_find_in_supervised(rl, run),
        *_find_in_workflows(run),
        *_find_in_rewards(run),
        *_find_in_output(rl),
    ]
    for source in run.sources:
        rules += _find_in_data(run, source)
        rules += _find_in_prompts(run, source)
    _warn_of_idle_new_tokens(config, run)
    messages = _find_replaced_preset(config)
    for key in config.find_chosen_keys():
        for rule in rules:
            if rule.covers(key):
                messages.setdefault(key, f"{key} has no effect {rule.reason}.")
    return messages


def refuse_idle_settings(
    messages: Mapping[str, str], identity: Mapping[str, object], stored: Mapping[str, object]
) -> None:
    """Raises InputError with the messages. A run that began with such a key gets only a warning.

    That run could not go on otherwise, since it may not change some keys.
    """
    refused = []
    for key, message in messages.items():
        if key in stored and stored[key] == identity.get(key):
            warn_once(f"{message} The run began with it, and goes on.")
        else:
            refused.append(message if key == "rl.algorithm.name" else f"{message} Remove it.")
    if refused:
        raise InputError(" ".join(refused))


def _find_replaced_preset(config: Config) -> dict[str, str]:
    """Finds an algorithm's name whose switches the config has replaced with another algorithm's."""
    algorithm = config.rl.algorithm
    # An epsilon does not make an algorithm what it is.
    switches = [key for key in PRESET_KEYS if key != "std_epsilon"]
    written = {key for key in switches if f"rl.algorithm.{key}" in config.written_keys}

    def has_values_of(name: str, key: str) -> bool:
        return getattr(algorithm, key) == get_preset_value(name, key)

    replaced = [key for key in switches if not has_values_of(algorithm.name, key)]
    own_keys = PRESETS[algorithm.name].keys() & switches
    # A user's function may well be a variant of the algorithm that is named.
    has_function = ":" in algorithm.advantage + algorithm.loss
    is_replaced = bool(own_keys) and own_keys <= set(replaced) and not has_function
    if replaced and len(written) == len(switches):
        # Earlier releases have written every switch into a run's config.json.
        is_replaced |= any(all(has_values_of(name, key) for key in written) for name in PRESETS)
    if not is_replaced or "rl.algorithm.name" not in config.written_keys:
        return {}
    message = (
        f'rl.algorithm.name has no effect: what makes it "{algorithm.name}" is replaced by '
        f"{', '.join(replaced)}, in the same block. Remove those keys, or else the name."
    )
    return {"rl.algorithm.name": message}


def _find_in_algorithm(rl: Settings, run: RunFeatures) -> Iterator[IdleKeys]:
    """A user's advantage or loss gets the whole block, and so may read any key."""
    block = "rl.algorithm"
    algorithm = rl.algorithm
    advantage = algorithm.advantage
    if advantage in ADVANTAGES and advantage not in ("standardized", "decoupled"):
        yield IdleKeys(block, "std_epsilon", f'on the advantage "{advantage}"')
    if advantage == "one":
        yield IdleKeys(block, "gamma kl_in overlong_penalty", 'on the advantage "one"')
    if algorithm.loss in ("cispo", "likelihood"):
        yield IdleKeys(block, "clip_low clip_high dual_clip", f'on the loss "{algorithm.loss}"')
    if algorithm.loss in LOSSES and algorithm.loss != "cispo":
        yield IdleKeys(block, "max_ratio", 'unless the loss is "cispo"')
    if not algorithm.kl_coef:
        yield IdleKeys(block, "kl_in kl_estimator kl_by_ratio", "without rl.algorithm.kl_coef")
    if algorithm.kl_in == "reward":
        yield IdleKeys(block, "kl_by_ratio", "on a KL penalty in the reward")
    if not algorithm.dynamic_sampling:
        keys = "max_sampling_tries oversampling"
        yield IdleKeys(block, keys, "without rl.algorithm.dynamic_sampling")
    elif algorithm.max_sampling_tries == 1:
        yield IdleKeys(block, "oversampling", "when rl.algorithm.max_sampling_tries is 1")
    if not algorithm.overlong_penalty:
        yield IdleKeys(block, "overlong_buffer", "without rl.algorithm.overlong_penalty")
    if advantage in ADVANTAGES and not any(source.workflow for source in run.sources):
        yield IdleKeys(block, "turn_credit", "on episodes of one turn")


def _find_in_sampling(rl: Settings, run: RunFeatures) -> Iterator[IdleKeys]:
    if not any(source.evaluates for source in run.sources):
        reason = "without rl.data.eval or rl.env.eval_episodes"
        if run.has_pass_rates:
            yield IdleKeys("rl.eval", "every sampling", reason)
        else:
            yield IdleKeys("rl", "eval", reason)
    if rl.curriculum and not rl.curriculum.max_skip:
        yield IdleKeys("rl.curriculum", "skip_easy skip_hard", "while rl.curriculum.max_skip is 0")
    if not rl.restricts_sampling:
        reason = (
            "unless the loss reads tokens that are sampled with top_k, top_p, min_p, "
            "suppress_tokens or min_new_tokens, and not greedily"
        )
        yield IdleKeys("rl.algorithm", "sampling_mask", reason)
    if not rl.sampling_mask_width or rl.rollout.engine in ("vllm", "stub"):
        yield IdleKeys("rl.rollout", "sampling_mask_width", "where no sampling mask is recorded")
    if rl.eval_sampling.temperature <= 0:
        yield IdleKeys("rl.eval.sampling", "top_p top_k min_p", "on greedy decoding")
    if rl.eval.sampling.n_samples_per_prompt == 1 and not run.has_pass_rates:
        reason = "without pass@k, which needs rl.eval.sampling.n_samples_per_prompt above 1"
        yield IdleKeys("rl.eval", "pass_reward", reason)


def _find_in_supervised(rl: Settings, run: RunFeatures) -> Iterator[IdleKeys]:
    job = f'in "{rl.algorithm.name}"'
    if not rl.algorithm.is_supervised:
        for source in run.sources:
            reason = f"{job}, which has data.max_prompt_tokens and rl.sampling.max_new_tokens"
            yield IdleKeys(f"{source.config_key}.data", "max_length", reason)
        return

    reason = f"{job}, which trains on no samples"
    yield IdleKeys("rl", "max_logprob_gap", reason)
    yield IdleKeys("rl.algorithm", "correction correction_mode correction_limit", reason)
    yield IdleKeys("rl.algorithm", "mask_truncated", reason)
    only_evaluates = f"{job}, which samples only to evaluate, with data.eval and a reward"
    for source in run.sources:
        if not source.eval_sets:
            yield IdleKeys(source.config_key, "reward", only_evaluates)
        table = source.table
        if table and not source.reward and not _reads_answers(table):
            yield IdleKeys(f"{source.config_key}.data", "answer_key", f"{job} without a reward")
    if any(source.eval_sets for source in run.sources):
        for name in _SAMPLER_KEYS.split():
            if getattr(rl.eval.sampling, name) is not None:
                yield IdleKeys("rl.sampling", name, f"{reason}, beside rl.eval.sampling.{name}")
        return
    names = f"{_SAMPLER_KEYS} eos_token_ids repetition_penalty suppress_tokens"
    yield IdleKeys("rl.sampling", names, only_evaluates)
    yield IdleKeys("rl.eval", "sampling pass_reward pass_on", only_evaluates)
    yield IdleKeys("rl.rollout", "engine options fp32_head", only_evaluates)
    yield IdleKeys("rl", "ray", only_evaluates)


def _reads_answers(table: TaskTable) -> bool:
    return table.answer_path in (table.prompt_path, *table.reply_paths, *table.input_paths)


def _warn_of_idle_new_tokens(config: Config, run: RunFeatures) -> None:
    """Configs of earlier releases have needed this key, so it is not refused."""
    algorithm = config.rl.algorithm
    samples = any(source.eval_sets for source in run.sources)
    is_idle = algorithm.is_supervised and not samples and algorithm.average != "constant"
    if is_idle and "rl.sampling.max_new_tokens" in config.find_chosen_keys():
        warn_once(
            f'rl.sampling.max_new_tokens has no effect in "{algorithm.name}" without a reward. '
            "data.max_length limits the rows."
        )


def _find_in_workflows(run: RunFeatures) -> Iterator[IdleKeys]:
    workflows = [source.workflow for source in run.sources if source.workflow]
    if not workflows:
        reason = "without a workflow, tools or an environment. A reward has rl.reward_timeout"
        yield IdleKeys("rl", "timeout", reason)
    has_user_workflow = not all(map(_is_builtin, workflows))
    if not has_user_workflow:
        yield IdleKeys("rl", "auxiliary_models", "without rl.workflow, which alone can call them")
    may_call_tools = any(getattr(workflow, "parses_tool_calls", True) for workflow in workflows)
    if not may_call_tools:
        yield IdleKeys("rl", "tool_parser", "where the model is offered no tools")
    for source in run.sources:
        if isinstance(source.workflow, Environment):
            names = " ".join(source.workflow.unused_settings)
            yield IdleKeys(f"{source.config_key}.env", names, "on this kind of environment")


def _is_builtin(workflow: object) -> bool:
    return isinstance(workflow, BuiltinWorkflow) and workflow.__module__.startswith("deepspeed_rl.")


def _find_in_rewards(run: RunFeatures) -> Iterator[IdleKeys]:
    scorers = collect_scorers(source.reward for source in run.sources)
    if not any(isinstance(scorer, FunctionScorer) for scorer in scorers):
        reason = "without a reward function. Environments and workflows have rl.timeout"
        yield IdleKeys("rl", "reward_timeout", reason)
    if all(isinstance(scorer, KernelScorer) for scorer in scorers):
        yield IdleKeys("rl", "reward_timeout_score", "without a reward that can time out")
    has_python_tool = any(
        "python" in (run.objects.tools or source.settings.tools) for source in run.sources
    )
    if not has_python_tool and not any(scorer.name == "code" for scorer in scorers):
        yield IdleKeys("rl", "sandbox", 'without the reward "code" or the tool "python"')


def _find_in_output(rl: Settings) -> Iterator[IdleKeys]:
    if not rl.checkpoint.keep:
        names = "best every" if rl.checkpoint.every else "best"
        yield IdleKeys("rl.checkpoint", names, "while rl.checkpoint.keep is 0")
    if not rl.logged_groups:
        yield IdleKeys("rl.report", "steps", "while rl.logged_groups is 0")


def _find_in_data(run: RunFeatures, source: Source) -> Iterator[IdleKeys]:
    block = f"{source.config_key}.data"
    data = source.settings.data
    if not run.has_images:
        yield IdleKeys(
            block, _IMAGE_KEYS, "without images. If only episodes show them, set rl.images"
        )

    eval_sets = data.eval.values() if isinstance(data.eval, dict) else [data.eval]
    train_has_splits = any(map(_has_splits, [data.train, run.objects.data]))
    eval_has_splits = any(map(_has_splits, [*eval_sets, run.objects.eval_data]))
    reason = "on files or rows. It selects within a data set on the Hub or in a folder"
    if not train_has_splits:
        yield IdleKeys(block, "train_split", reason)
    if not eval_has_splits:
        yield IdleKeys(block, "eval_split", reason)
    if not train_has_splits and not eval_has_splits:
        yield IdleKeys(block, "subset", reason)

    if not _has_rows(source):
        names = "prompt_key answer_key ignored_columns max_prompt_tokens overlong shuffle stream"
        yield IdleKeys(block, names, f"without {block}.train")
    if data.ignored_columns and source.table and not source.stream:
        columns = {normalize_name(name) for name in source.table.columns}
        for task in _iter_eval_tasks(source):
            columns.update(map(normalize_name, task.row))
        for name in data.ignored_columns:
            if normalize_name(name) not in columns and not name.startswith("messages."):
                yield IdleKeys(block, "ignored_columns", f"on {name!r}, which is no column")


def _has_splits(data: object) -> bool:
    """True if `data` is a dict of splits, or may name a data set on the Hub or in a folder."""
    if isinstance(data, Mapping):
        return True
    items = data if isinstance(data, list | tuple) else [data]
    names = [os.fspath(item) for item in items if isinstance(item, str | os.PathLike)]
    return any(not name.lower().endswith((*SUFFIXES, "*")) for name in names)


def _find_in_prompts(run: RunFeatures, source: Source) -> Iterator[IdleKeys]:
    block = f"{source.config_key}.data"
    data = source.settings.data
    # The config.json of an earlier release spells out false, which asks for nothing.
    keys = "template system_prompt" + (" apply_chat_template" if data.apply_chat_template else "")
    if isinstance(source.workflow, Environment) and not source.workflow.reads_prompt:
        reason = f"on this environment, which writes its own prompts. See {source.config_key}.env"
        yield IdleKeys(block, keys, reason)
    elif not _has_rows(source):
        yield IdleKeys(block, keys, f"without {block}.train")
    elif data.system_prompt:
        message = {"role": "system", "content": data.system_prompt}
        if not any(task.prompt[:1] == [message] for task in _iter_tasks(source)):
            if _inspects_all_rows(source):
                reason = "where every row has its own system message, or is already tokens"
                yield IdleKeys(block, "system_prompt", reason)
            else:
                # A row that was left out may need it, so a refusal could be wrong.
                warn_once(
                    f"{block}.system_prompt has no effect on the rows that were tried, which have "
                    "their own system message."
                )

    if not data.chat_template_args:
        return
    if not _renders_chats(source, run.tokenizer):
        reason = "on prompts that go through no chat template. See apply_chat_template"
        yield IdleKeys(block, "chat_template_args", reason)
    template = str(data.chat_template_args.get("chat_template") or run.tokenizer.chat_template)
    for name in data.chat_template_args:
        if name not in BUILTIN_OPTIONS and name not in template:
            reason = f"on this model, whose chat template never reads {name!r}"
            yield IdleKeys(block, "chat_template_args", reason)


def _renders_chats(source: Source, tokenizer: PreTrainedTokenizerBase) -> bool:
    if not source.workflow:
        return any(not isinstance(task.prompt, str) for task in _iter_tasks(source))
    if isinstance(source.workflow, Environment):
        return source.workflow.renders_chats(tokenizer)
    return True


def _has_rows(source: Source) -> bool:
    return bool(source.table) or any(task.row for task in _iter_eval_tasks(source))


def _iter_eval_tasks(source: Source) -> Iterator[Task]:
    for _, tasks in source.iter_held_out():
        yield from tasks


def _inspects_all_rows(source: Source) -> bool:
    return not source.stream and len(source.table or ()) < MAX_INSPECTED_ROWS


def _iter_tasks(source: Source) -> Iterator[Task]:
    """Yields the evaluation tasks, and training tasks that are spread over the table."""
    yield from _iter_eval_tasks(source)
    table = source.table
    if table:
        for index in range(0, len(table), 1 + len(table) // MAX_INSPECTED_ROWS):
            task = table.get(index)
            if task:
                yield task
