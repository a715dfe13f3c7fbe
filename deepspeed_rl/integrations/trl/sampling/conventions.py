"""Makes a run read its rows, call its tools and call its rewards as TRL does."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from transformers import GenerationConfig, PreTrainedConfig, ProcessorMixin, TrainerState

from deepspeed_rl.concurrency.threads import is_async
from deepspeed_rl.config.tasks import EnvSettings, RewardSettings
from deepspeed_rl.data.locate import Data
from deepspeed_rl.data.tasks import TaskTable
from deepspeed_rl.distributed import collectives
from deepspeed_rl.errors import InputError, warn_once
from deepspeed_rl.integrations.trl.online.online_config import OnlineConfig
from deepspeed_rl.integrations.trl.sampling import generation_settings
from deepspeed_rl.integrations.trl.sampling.prompts import (
    ChatEncoder,
    ProcessingClass,
    PromptFormat,
    has_images,
    is_chat,
    list_column_images,
)
from deepspeed_rl.integrations.trl.sampling.replies import ReplyParser
from deepspeed_rl.integrations.trl.sampling.reward_models import (
    RewardModel,
    TrlRewardModelScorer,
    load_reward_model,
)
from deepspeed_rl.integrations.trl.sampling.rewards import RewardInputs, TrlFunctionScorer
from deepspeed_rl.plugins import get_object_name
from deepspeed_rl.rewards import builtin
from deepspeed_rl.rewards.factory import RewardContext
from deepspeed_rl.rewards.reward import choose_label
from deepspeed_rl.rewards.scorer import Scorer
from deepspeed_rl.tokenization.template_probes import supports_tools
from deepspeed_rl.workflows.sources import SourceContext
from deepspeed_rl.workflows.workflow import UserValue, WorkflowLike

# A string is the name or the folder of a reward model.
RewardFunc = Callable[..., Any] | torch.nn.Module | str

ENV_POOL_SIZE = 512
INSPECTED_ROWS = 1000
UNLIMITED_TURNS = 1_000_000
# With one of these in `rl`, a script has asked for our own reader, or our own tool loop.
_READER_KEYS = ("prompt_key", "template", "system_prompt", "apply_chat_template", "ignored_columns")
_LOOP_KEYS = ("env", "workflow_args", "tool_parser", "tools", "workflow")


class RewardFuncs:
    """A trainer's `reward_funcs`, with the reward models among them loaded.

    Attributes:
        names: TRL's name of each.
    """

    def __init__(
        self,
        functions: RewardFunc | Sequence[RewardFunc] | None,
        processing_classes: UserValue,
        args: OnlineConfig,
    ) -> None:
        self._functions = _to_list(functions)
        tokenizers = _to_list(processing_classes) or [None] * len(self._functions)
        self._check_count("reward_processing_classes", tokenizers)
        self._check_count("reward_weights", args.reward_weights)
        init_kwargs = {"trust_remote_code": args.trust_remote_code}
        init_kwargs |= cast(dict, args.model_init_kwargs or {})
        self.models: dict[int, RewardModel] = {}
        self.names = []
        for index, function in enumerate(self._functions):
            if isinstance(function, str | torch.nn.Module):
                self.models[index] = load_reward_model(function, tokenizers[index], init_kwargs)
                self.names.append(self.models[index].name)
            else:
                self.names.append(get_object_name(function))
        pairs = itertools.pairwise(self._functions)
        if any(is_async(first) and not is_async(second) for first, second in pairs):
            warn_once(
                "The rewards run in the order of reward_funcs. TRL runs the async ones last, "
                "which shows if one reads what another has left."
            )

    def __len__(self) -> int:
        return len(self._functions)

    def __iter__(self) -> Iterator[RewardFunc]:
        return iter(self._functions)

    def list_entries(self, weights: Sequence[float] | None) -> list[RewardSettings]:
        self._check_count("reward_weights", weights)
        entries = []
        for function, weight in zip(self._functions, weights or [1.0] * len(self), strict=True):
            if isinstance(function, str):
                entries.append(RewardSettings("reward_model", float(weight), {"model": function}))
            else:
                entries.append(RewardSettings(function, float(weight)))
        return entries

    def map_labels(self) -> dict[str, str]:
        """Returns TRL's name for each label of ours. Several functions may have one name."""
        names: dict[str, str] = {}
        for index, name in enumerate(self.names):
            label = TrlRewardModelScorer.name if index in self.models else name
            names[choose_label(label, names)] = name
        return names

    def _check_count(self, name: str, values: Sequence[object] | None) -> None:
        if values is not None and len(values) != len(self):
            raise InputError(f"{name} has {len(values)} entries for {len(self)} reward functions.")


def _to_list(value: UserValue) -> list[UserValue]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _iter_first_rows(data: object, count: int) -> Iterator[Mapping[str, Any]]:
    # An iterator would lose these rows.
    if isinstance(data, Iterable) and not isinstance(data, Iterator):
        yield from (row for row in itertools.islice(data, count) if isinstance(row, Mapping))


def _shows_images(data: object) -> bool:
    for row in _iter_first_rows(data, INSPECTED_ROWS):
        prompt = row.get("prompt", "")
        if list_column_images(row) is not None or (is_chat(prompt) and has_images(prompt)):
            return True
    return False


class TrlConventions:
    """Implements `Conventions` for one call of `train` or `evaluate`.

    Args:
        args: The trainer's config.
        processing_class: The policy's tokenizer or processor.
        model_config: The policy's config.
        context: The most tokens that a prompt and its completion may have.
        reward_funcs: The trainer's rewards.
        get_state: Returns the trainer's state.
        tools: The trainer's `tools`.
        environment_factory: The trainer's `environment_factory`.
        needs_rewards: False if an episode may go without a reward.

    Attributes:
        rewards: The `reward` of our `Trainer`.
    """

    def __init__(
        self,
        args: OnlineConfig,
        processing_class: ProcessingClass,
        model_config: PreTrainedConfig,
        context: int,
        reward_funcs: RewardFuncs,
        get_state: Callable[[], TrainerState],
        tools: Sequence[Callable[..., UserValue]] = (),
        environment_factory: UserValue = None,
        needs_rewards: bool = True,
    ) -> None:
        self._args = args
        self._needs_rewards = needs_rewards
        self._tools = tools
        self._environment_factory = environment_factory
        self._context = context
        self._has_processor = isinstance(processing_class, ProcessorMixin)
        self._image_token_id = None
        if self._has_processor:
            self._image_token_id = getattr(model_config, "image_token_id", None)
        self.rewards = reward_funcs.list_entries(args.reward_weights)
        self._reward_models = {
            id(self.rewards[index]): model for index, model in reward_funcs.models.items()
        }

        self._data_settings = args.get_rl_block().get("data") or {}
        self._template_kwargs = dict(cast(dict, args.chat_template_kwargs or {}))
        self._template_kwargs |= self._data_settings.get("chat_template_args") or {}
        # Only a trainer that takes tools prepares messages and parses replies, and RLOO takes none.
        takes_tools = hasattr(args, "max_tool_calling_iterations")
        self._max_iterations = getattr(args, "max_tool_calling_iterations", None)
        needs_parts = takes_tools and self._has_processor
        self._encoder = ChatEncoder(processing_class, self._template_kwargs, needs_parts)
        tokenizer = self._encoder.tokenizer
        has_template = bool(getattr(tokenizer, "response_template", None))
        self._parser = ReplyParser(tokenizer, takes_tools and has_template)
        self._inputs = RewardInputs(args, self._parser, get_state)

    def build_rl_defaults(
        self, generation_config: GenerationConfig, train_dataset: object
    ) -> dict[str, Any]:
        """Returns the part of the `rl` block that follows from the model, data and tools."""
        rl: dict[str, Any] = {"sampling": self._build_sampling(generation_config, train_dataset)}
        if collectives.get_world_size() > 1 and self.rewards:
            warn_once(
                "Each rank's rewards get whole groups, which go to the ranks in turn. TRL gives "
                "them consecutive samples, so a reward that compares across groups may differ."
            )
        has_tools = bool(self._tools or self._environment_factory)
        # A tool or an environment may show an image, though no row has one.
        if self._has_processor and (has_tools or _shows_images(train_dataset)):
            rl["images"] = True
        if not has_tools:
            return rl
        limit = UNLIMITED_TURNS if self._max_iterations is None else self._max_iterations + 1
        if self._environment_factory:
            rl["env"] = {"max_turns": limit, "form": "trl", "pool_size": ENV_POOL_SIZE}
        else:
            rl["workflow_args"] = {"max_turns": limit, "whole_completions": True}
        return rl

    def _build_sampling(
        self, generation_config: GenerationConfig, train_dataset: object
    ) -> dict[str, Any]:
        args = self._args
        arguments = args.collect_generation_arguments()
        own_sampling = args.get_rl_block().get("sampling") or {}
        sampling: dict[str, Any]
        if args.use_vllm:
            # vLLM samples until its context is full.
            sampling = {"max_new_tokens": args.vllm_max_model_length or self._context}
        else:
            sampling = generation_settings.convert_model_defaults(
                arguments | own_sampling, generation_config.to_dict()
            )
        if self._image_token_id is not None:
            sampling["suppress_tokens"] = [self._image_token_id]
        eos_ids = generation_settings.list_ids(self._encoder.tokenizer.eos_token_id)
        eos_ids += generation_settings.list_ids(generation_config.eos_token_id)
        eos_ids = self._add_end_of_turn(list(dict.fromkeys(eos_ids)), train_dataset)
        eos_ids = generation_settings.choose_eos_ids(eos_ids, arguments, args.use_vllm)
        return sampling | {"eos_token_ids": eos_ids}

    def _add_end_of_turn(self, eos_ids: list[int], data: object) -> list[int]:
        """In a chat, the token with which the template ends a turn also ends a reply."""
        prompts = [row.get("prompt") for row in _iter_first_rows(data, 1)]
        has_chats = any(map(is_chat, prompts))
        has_tools = self._tools or self._environment_factory
        if not self._encoder.processing_class.chat_template or not (has_chats or has_tools):
            return eos_ids
        end_of_turn = self._encoder.find_end_of_turn()
        if end_of_turn is None or end_of_turn in eos_ids:
            return eos_ids
        if prompts and not has_chats:
            warn_once(
                "A reply also ends with the chat template's end of turn. TRL samples past that "
                "token, since the first row has no chat in its prompt column."
            )
        return [*eos_ids, end_of_turn]

    def choose_table(self, data: Data) -> Callable[..., TaskTable] | None:
        is_object = not isinstance(data, str) and not hasattr(data, "__fspath__")
        if not is_object or any(self._data_settings.get(key) for key in _READER_KEYS):
            return None
        kept_columns = self._args.used_columns if self._args.remove_unused_columns else None
        new_tokens = self._args.max_completion_length or 0
        prompt_format = PromptFormat(self._encoder, self._context, new_tokens, kept_columns)
        return functools.partial(prompt_format.make_table, data)

    def build_workflow(self, context: SourceContext) -> WorkflowLike | None:
        if not (self._tools or self._environment_factory):
            return None
        tokenizer = context.vocabulary.tokenizer
        template = self._template_kwargs.get("chat_template") or tokenizer.chat_template
        lacks_tools = isinstance(template, str) and not supports_tools(tokenizer, template)
        if not template or lacks_tools or self._args.get_rl_block().keys() & _LOOP_KEYS:
            warn_once(
                "The chat template knows no tools, or rl has settings for our own tool loop, so "
                "that loop runs. There max_completion_length bounds each reply, and a tool's "
                "result or error becomes a text."
            )
            return None

        from deepspeed_rl.integrations.trl.sampling.environments import EnvironmentWorkflow
        from deepspeed_rl.integrations.trl.sampling.tool_loop import (
            ToolWorkflow,
            TrlToolLoop,
            adapt_to_tools,
        )

        warn_once(
            "An episode's tools are called as soon as its reply ends. TRL calls them in the "
            "order of the samples, which shows if the tools share a state."
        )
        loop = TrlToolLoop(*adapt_to_tools(self._encoder), self._max_iterations, context.rl.timeout)
        if not self._environment_factory:
            return ToolWorkflow(loop, self._tools)
        settings = context.rl.env or EnvSettings()
        group_size = context.rl.eval_sampling.n_samples_per_prompt
        if self.rewards and self._inputs.eval_batch_size > group_size:
            warn_once("In an evaluation with environments, a reward gets one group at a time.")
        # A server may allow only as many sessions as TRL would open.
        limit = max(self._inputs.batch_size, self._inputs.eval_batch_size, group_size)
        plain_loop = TrlToolLoop(self._encoder, self._parser, 0, context.rl.timeout)
        return EnvironmentWorkflow(
            loop,
            plain_loop,
            self._environment_factory,
            self._tools,
            settings,
            limit,
            self._needs_rewards,
        )

    def build_scorer(self, entry: RewardSettings, context: RewardContext) -> Scorer | None:
        if id(entry) in self._reward_models:
            model = self._reward_models[id(entry)]
            return TrlRewardModelScorer(model, self._inputs, self._template_kwargs, context.device)
        is_ours = getattr(entry.name, "__module__", None) == builtin.__name__
        if is_ours or entry.args or not callable(entry.name):
            return None
        return TrlFunctionScorer(entry.name, self._inputs, context)
