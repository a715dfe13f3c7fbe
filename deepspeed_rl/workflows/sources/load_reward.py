"""Chooses a source's default reward, and checks that a reward fits the source's rows."""

import importlib.util

from deepspeed_rl.data.columns import format_columns
from deepspeed_rl.data.tasks import TaskTable
from deepspeed_rl.errors import InputError, warn_once
from deepspeed_rl.rewards.answer_check import NUM_CHECKED_ANSWERS, check_reference_answers
from deepspeed_rl.rewards.answers import is_latex
from deepspeed_rl.rewards.reward import Reward
from deepspeed_rl.rewards.scorer import Scorer
from deepspeed_rl.tokenization.vocabulary import Vocabulary
from deepspeed_rl.types import Task

_NUM_CHECKED_TASKS = 16


def choose_default_reward(table: TaskTable, resumed_rewards: object) -> tuple[str, str]:
    """Returns the name of the built-in reward that suits the table's answers, and the reason.

    Args:
        table: The rows whose answers are looked at.
        resumed_rewards: The list of the rewards' names in the checkpoint of a resumed run.
    """
    # The table keeps an answer that is not a string as a tuple of its repr.
    texts = (answer if isinstance(answer, str) else answer[0] for answer in table.answers)
    # LaTeX needs another reward, because last_number would read \frac{1}{2} as 2.
    if not any(map(is_latex, texts)):
        return "last_number", "since no answer is in LaTeX"
    # Installing or removing math_verify must not change the reward of a resumed run.
    for name in ("boxed", "math"):
        if resumed_rewards == [name]:
            return name, "since the run began with it"
    if importlib.util.find_spec("math_verify"):
        return "math", "since some answers are in LaTeX"
    reason = (
        "since some answers are in LaTeX. "
        "It compares text; with pip install '.[math]', values are compared"
    )
    return "boxed", reason


def check_group_size(reward: Reward, group_size: int) -> None:
    """Raises InputError if a reward ranks the samples of a prompt, and there is only one."""
    for scorer in reward.scorers.values():
        if scorer.compares_samples and group_size < 2:
            raise InputError(
                f"The reward {scorer.name} ranks the samples of a prompt, so one sample teaches "
                'nothing. Set rl.sampling.n_samples_per_prompt to 2 or more, or use "judge".'
            )


def check_reward_fits(reward: Reward, table: TaskTable, vocabulary: Vocabulary) -> None:
    """Raises InputError if the reward needs a column that the rows lack, or rejects an answer."""
    columns = [name for name in table.columns if (name,) != table.prompt_path]
    has_answers = table.answer_path is not None
    for scorer in reward.scorers.values():
        scorer.check_columns(columns, has_answers, table.source(0))
        if type(scorer).check_tasks is not Scorer.check_tasks:
            scorer.check_tasks(_sample_tasks(table))
        if not scorer.check_answer:
            continue
        if not has_answers:
            raise InputError(
                f"{table.source(0)} has no column of answers, which the reward {scorer.name} "
                "needs. Choose another reward, or set data.answer_key to one of: "
                f"{format_columns(table.row(0))}."
            )
        table.check_answers(scorer.check_answer)
        check_reference_answers(scorer.name, table.sample_answers(NUM_CHECKED_ANSWERS), vocabulary)
    if table.unanswered:
        first = table.source(table.unanswered[0])
        warn_once(
            f"{len(table.unanswered)} rows have no answer, so the reward gets None. "
            f"The first is {first}."
        )


def _sample_tasks(table: TaskTable) -> list[Task]:
    """Returns the tasks of evenly spaced rows, from the first to the last."""
    last = len(table) - 1
    indices = {step * last // (_NUM_CHECKED_TASKS - 1) for step in range(_NUM_CHECKED_TASKS)}
    tasks = [table.get(index) for index in sorted(indices)]
    return [task for task in tasks if task]
