"""Shows a teacher more than the policy saw: a reference solution, feedback, or a right reply."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from deepspeed_rl.config.algorithm import FEEDBACK_FIELD, SIBLING_FIELD
from deepspeed_rl.config.settings import Settings
from deepspeed_rl.data.columns import ColumnPath, format_path, get_column
from deepspeed_rl.data.teacher_template import PROMPT, ContextText, TeacherTemplate, has_value
from deepspeed_rl.distributed import collectives
from deepspeed_rl.errors import InputError, suggest, warn_once
from deepspeed_rl.model.io.loading import ModelSource
from deepspeed_rl.model.policy import Row
from deepspeed_rl.monitoring.logs import Metrics
from deepspeed_rl.rewards.replies import decode_full_reply
from deepspeed_rl.rewards.reward import parse_reward_entries
from deepspeed_rl.rewards.scorer import Sample
from deepspeed_rl.tokenization.encoding import is_far_over_limit
from deepspeed_rl.tokenization.vocabulary import Vocabulary
from deepspeed_rl.trainer.step_data import StepData, build_row
from deepspeed_rl.trainer.teacher_prompts import TeacherPrompts
from deepspeed_rl.types import Experience, Group, episode_reward
from deepspeed_rl.workflows.sources import Source

_KEY = "rl.algorithm.teacher_context"
_ANSWER: ColumnPath = ("answer",)
_SILENT_REWARDS = ("length_penalty", "repetition_penalty", "reward_model", "ranking_judge")
# A sum may fall short of `success_reward` by this much through rounding alone.
_ROUNDING = 1e-9
_NO_CONTEXT = "no_context"
_TOO_LONG = "too_long"


class _SourceTemplate(NamedTuple):
    template: TeacherTemplate
    graded_fields: list[ColumnPath]  # These come from the rewards, and the others from the row.


class TeacherContext:
    """Builds the sequences that the teacher reads. It has no state, so a resume needs none.

    Raises:
        InputError: If no source can fill some field, or a source's prompts cannot take the text.
    """

    def __init__(
        self,
        rl: Settings,
        sources: Sequence[Source],
        vocabulary: Vocabulary,
        model_source: ModelSource,
    ) -> None:
        self._max_tokens = rl.algorithm.count_context_tokens(rl.sampling.max_new_tokens)
        # Another model knows more than the policy even without a context.
        self._teaches_only_by_context = not rl.algorithm.teacher_model
        self._success_reward = rl.algorithm.success_reward
        self._max_sequence_tokens = model_source.limits.context
        self._sources = sources
        self._vocabulary = vocabulary
        self._templates = []
        for source in sources:
            prompt_path = source.table.prompt_path if source.table else None
            template = TeacherTemplate(rl.algorithm.context_paragraphs, prompt_path)
            self._templates.append(_SourceTemplate(template, _list_graded_fields(template, source)))
            _check_text_braces(template, source)
            self._check_placement(template, source, bool(model_source.images))
        if not any(source.lacks_data for source in sources):
            self._check_fields()

    def add_to(self, data: StepData, groups: Mapping[int, Group]) -> Metrics:
        """Gives `data`, which holds `groups`, the teacher's rows. All ranks call it."""
        rows: list[Row | str] = []
        for group in groups.values():
            prompts = TeacherPrompts(group.task, self._vocabulary.tokenizer)
            template = self._templates[group.source].template
            for episode in group.episodes:
                context = template.fill(functools.partial(self._look_up, group, episode))
                rows += self._build_episode_rows(episode, context, prompts)

        counts: Counter[str] = Counter()
        for index, (sequence, row) in enumerate(zip(data.sequences, rows, strict=True)):
            if isinstance(row, Row):
                data.teacher_rows[index] = row
                counts["tokens"] += len(row.tokens) - len(sequence.as_array("tokens"))
                continue
            counts[row] += 1
            if self._teaches_only_by_context:
                data.untaught.append(index)
        return self._compute_metrics(len(rows), counts)

    def describe(self, source_index: int) -> str:
        """Returns what the teacher is shown for a source's first row, for the run's summary."""
        table = self._sources[source_index].table
        template, graded_fields = self._templates[source_index]

        def look_up(path: ColumnPath) -> object:
            if path in graded_fields:
                return f"{{{format_path(path)}}}"
            return _read_field(table.row(0), table.answer(0), path) if table else None

        context = template.fill(look_up)
        return repr(f"{context.before}{{prompt}}{context.after}") if context else "no context"

    def _build_episode_rows(
        self, episode: list[Experience], context: ContextText | None, prompts: TeacherPrompts
    ) -> Sequence[Row | str]:
        """Returns each sequence's row, or the name of the metric that counts why it has none."""
        if context is None:
            return [_NO_CONTEXT] * len(episode)
        if is_far_over_limit("".join(context), self._vocabulary.tokenizer, self._max_tokens):
            return [_TOO_LONG] * len(episode)
        first = prompts.place(context, episode[0].prompt_ids)
        rows: list[Row | str] = []
        for sequence in episode:
            replacement = first
            if sequence is not episode[0] and not (first and first.fits(sequence.prompt_ids)):
                # A workflow has begun another chat, or has rewritten the start of this one.
                replacement = prompts.place(context, sequence.prompt_ids)
            if not replacement:
                warn_once(
                    f"Some prompts have no user's turn that {_KEY} could be added to. "
                    "teacher/no_context counts them."
                )
                rows.append(_NO_CONTEXT)
                continue
            row = replacement.apply(build_row(sequence, ()))
            added = len(replacement.new) - len(replacement.old)
            fits = added <= self._max_tokens and len(row.tokens) <= self._max_sequence_tokens
            rows.append(row if fits else _TOO_LONG)
        return rows

    def _look_up(self, group: Group, episode: list[Experience], path: ColumnPath) -> object:
        if path not in self._templates[group.source].graded_fields:
            return _read_field(group.task.row, group.task.answer, path)
        if path[0] == SIBLING_FIELD:
            return self._find_successful_reply(group, episode)
        feedback = episode[-1].feedback
        if path[1:]:
            return feedback.get(format_path(path[1:]))
        reward = self._sources[group.source].reward
        weights = reward.weights if reward else {}
        # A reward of weight 0 is only logged. The order of scoring may vary, and this one does not.
        labels = [label for label in sorted(feedback) if weights.get(label) != 0]
        return "\n".join(str(feedback[label]) for label in labels if has_value(feedback[label]))

    def _find_successful_reply(self, group: Group, episode: list[Experience]) -> str | None:
        """A sample is never shown itself, since the teacher would only copy it."""
        source_reward = self._sources[group.source].reward
        rank_weights = source_reward.rank_weights if source_reward else {}
        for other in group.episodes:
            reward = episode_reward(other)
            if other is episode or other[-1].failure or reward is None:
                continue
            # Even a group of wrong replies has a winner, so a rank is no part of a success.
            for label, weight in rank_weights.items():
                reward -= weight * (other[-1].scores.get(label) or 0)
            if reward >= self._success_reward - _ROUNDING:
                sample = Sample.from_episode(group.task, other, step=0)
                return decode_full_reply(sample, self._vocabulary)
        return None

    def _compute_metrics(self, num_sequences: int, counts: Counter[str]) -> Metrics:
        local = [num_sequences, counts[_NO_CONTEXT], counts[_TOO_LONG], counts["tokens"]]
        sums = collectives.all_reduce_sum(torch.tensor(local))
        total, no_context, too_long, tokens = sums.tolist()
        if too_long:
            warn_once(
                f"Some of the teacher's contexts have over {self._max_tokens} tokens, which is "
                "rl.algorithm.max_context_tokens, or outgrow the model's context. They are left "
                "out, and teacher/too_long counts them."
            )
        if no_context == total:
            warn_once(f"No sample of a step had anything for the fields of {_KEY}.")
        return {
            "teacher/no_context": no_context / total,
            "teacher/too_long": too_long / total,
            "teacher/context_tokens": tokens / max(1, total - no_context - too_long),
        }

    def _check_placement(self, template: TeacherTemplate, source: Source, has_images: bool) -> None:
        if template.has_text_before_prompt and (source.workflow or has_images):
            raise InputError(
                f"With images, tools, an environment or a workflow, {_KEY} can only follow the "
                "prompt. Move {prompt} to its start."
            )
        task = source.table.get(0) if source.table and not source.workflow else None
        if not task:
            return
        context = ContextText("a" if template.has_text_before_prompt else "", "a")
        if not TeacherPrompts(task, self._vocabulary.tokenizer).place(context, task.prompt_ids):
            raise InputError(
                f"{task.source}: the prompt has no user's message that {_KEY} could be added to. "
                "Store it as messages, or as a text without special tokens."
            )

    def _check_fields(self) -> None:
        """In a mixture, one source that can fill a field is enough."""
        problems: dict[ColumnPath, list[str | None]] = {}
        for source, (template, graded_fields) in zip(self._sources, self._templates, strict=True):
            for path in template.fields:
                find = _find_grading_problem if path in graded_fields else _find_column_problem
                problems.setdefault(path, []).append(find(source, path))
        for path, by_source in problems.items():
            for problem in filter(None, by_source):
                message = f"{_KEY} has {{{format_path(path)}}}, and {problem}"
                if all(by_source):
                    raise InputError(message)
                warn_once(f"{message} Its samples go without that paragraph.")


def _read_field(row: Mapping[str, object], answer: object, path: ColumnPath) -> object:
    value = get_column(row, path)
    return answer if value is None and path == _ANSWER else value


def _check_text_braces(template: TeacherTemplate, source: Source) -> None:
    """The teacher would read a field's name in place of its value, and so learn nothing from it."""
    names = {*_ANSWER, *PROMPT, FEEDBACK_FIELD, SIBLING_FIELD}
    names.update(source.table.columns if source.table else ())
    for braces, name in template.text_braces.items():
        if name in names:
            raise InputError(
                f"{braces} in {_KEY} would stay text. A field is {{{name}}} or {{{name}.key}}, and "
                f"after a backslash's command, as in LaTeX, it is {{{{{{{name}}}}}}}. To keep the "
                f"braces as text, write {{{braces}}}."
            )


def _list_graded_fields(template: TeacherTemplate, source: Source) -> list[ColumnPath]:
    """Returns the fields that the rewards fill. Without rewards, a column may have such a name."""
    paths = []
    for path in template.fields:
        if path[0] != FEEDBACK_FIELD and path != (SIBLING_FIELD,):
            continue
        if not source.table or path[0] not in source.table.columns:
            paths.append(path)
        elif source.reward or source.workflow:
            raise InputError(
                f"{{{path[0]}}} in {_KEY} may mean what the rewards give, or the column of that "
                f"name in the data of {source.title}. Rename the column."
            )
    return paths


def _find_grading_problem(source: Source, path: ColumnPath) -> str | None:
    if source.workflow:
        return None
    if not source.reward:
        return f"{source.title} has no reward. Set {source.config_key}.reward."
    if path[0] == SIBLING_FIELD and source.reward.is_rank():
        return (
            f"the reward of {source.title} only ranks replies. Add one that says which are right."
        )
    label = format_path(path[1:])
    if label and label not in source.reward.weights:
        return f"{source.title} has no reward {label!r}. {suggest(label, source.reward.weights)}"
    weights = source.reward.weights
    read = [label] if label else [each for each in weights if weights[each]]
    entries = dict(zip(weights, parse_reward_entries(source.reward_spec), strict=True))
    if path[0] == FEEDBACK_FIELD and all(entries[each].name in _SILENT_REWARDS for each in read):
        return f"none comes from the rewards {read} of {source.title}. Add one that gives feedback."
    return None


def _find_column_problem(source: Source, path: ColumnPath) -> str | None:
    table = source.table
    if not table:
        return f"{source.title} has no rows."
    for index in range(len(table)):
        if has_value(_read_field(table.row(index), table.answer(index), path)):
            return None
    name = format_path(path)
    known = sorted({*map(str, table.columns), FEEDBACK_FIELD, SIBLING_FIELD} - {name})
    return (
        f"no row of {source.title} has anything in such a column. {suggest(name, known)} "
        f"To keep the braces as text, write {{{{{name}}}}}."
    )
