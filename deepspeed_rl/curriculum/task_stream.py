"""Draws the rows that a sampler chooses, tells it their results, and saves both."""

import math
import pickle
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch.distributed as dist

from deepspeed_rl.checkpoint.user_state import pickle_state, unpickle_state
from deepspeed_rl.config.settings import Settings
from deepspeed_rl.curriculum.pass_rates import PassRates, write_pass_rates
from deepspeed_rl.curriculum.sampler import Candidate, GroupResult, Sampler
from deepspeed_rl.curriculum.skipping import Curriculum
from deepspeed_rl.data.columns import Row
from deepspeed_rl.data.order import TaskStream
from deepspeed_rl.data.tasks import TaskTable
from deepspeed_rl.distributed import collectives
from deepspeed_rl.errors import InputError, first_line, no_exit, warn_once
from deepspeed_rl.monitoring.eval_metrics import find_passed_samples
from deepspeed_rl.monitoring.logs import Metrics
from deepspeed_rl.plugins import get_object_name
from deepspeed_rl.seeds import derive_seed
from deepspeed_rl.stateful import find_state_owner
from deepspeed_rl.types import Group, Task, episode_reward
from deepspeed_rl.workflows.sources import Source

# This file of a checkpoint is part of the stored format.
STATE_FILE = "sampler.pkl"
# The run stops if a sampler has chosen no row in this many passes over the data, and tries more.
MAX_EMPTY_PASSES = 10
MIN_TRIES = 10_000
# During a run, pass_rates.jsonl is rewritten only if that takes so many lines for each new group.
MAX_LINES_PER_GROUP = 100


class _Choice(NamedTuple):
    """A group's row. Checkpoints store these fields in their order."""

    row_index: int
    next_position: int  # The source's position after the draw.
    num_skipped: int


class _TableRows(Sequence[Row]):
    """Shows a table's rows without unpickling them all."""

    def __init__(self, table: TaskTable) -> None:
        self._table = table

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int | slice) -> Row | list[Row]:  # type: ignore[override]
        if isinstance(index, slice):
            return [self._table.row(each) for each in range(len(self))[index]]
        return self._table.row(index)


class SampledTaskStream(TaskStream):
    """The weights choose each group's source, and a sampler its row. Every rank has one.

    The sampler is asked once for each group's number. Its choice is kept until a step has
    examined that group, so one that is drawn again, after an abort or on resuming, has the same
    row, whatever the sampler has learned since.
    """

    def __init__(self, rl: Settings, sources: Sequence[Source], sampler: Sampler | None) -> None:
        """Without a user's `sampler`, that of `rl.curriculum` chooses."""
        super().__init__(sources, rl.seed, rl.prompts_per_step)
        self._rl = rl
        self._row_sources = sources
        if sampler is None:
            assert rl.curriculum
            sampler = Curriculum(rl.curriculum)
        self._sampler = sampler
        self._title = f"the sampler {get_object_name(sampler)}"
        self._step = 1
        # Both are by the group's number. A stream would have to start over to read a task again.
        self._choices: dict[int, _Choice] = {}
        self._chosen_tasks: dict[int, Task] = {}
        # Only the first rank keeps them, by the source's name.
        self._pass_rates: dict[str, PassRates] = {}
        if dist.get_rank() == 0:
            self._pass_rates = {each.name: PassRates(each) for each in sources if each.table}
        self._unwritten_groups = 0
        self._written_lines: int | None = None
        if rl.checkpoint.keep:
            # A state that cannot be saved should not come to light after hours.
            self._pickle_sampler()

    def _read_task(self, number: int, source_index: int, position: int) -> tuple[Task, int]:
        source = self._row_sources[source_index]
        if not source.table:
            return super()._read_task(number, source_index, position)
        task = self._chosen_tasks.get(number)
        if task is None and number in self._choices:
            choice = self._choices[number]
            task = _load_task(source, choice.row_index, choice.next_position - 1)
            if task is None:
                # The run has resumed with a lower limit on a prompt's length.
                self._forget_choices(lambda other: other >= number)
        if task is None:
            task, self._choices[number] = self._ask_sampler(source, position)
        self._chosen_tasks[number] = task
        return task, self._choices[number].next_position

    def _ask_sampler(self, source: Source, first_position: int) -> tuple[Task, _Choice]:
        assert source.table
        num_rows = len(source.table)
        num_skipped = 0
        too_long: set[int] = set()
        advice = "Return a row's index from choose()"
        position = first_position
        while position - first_position < MAX_EMPTY_PASSES * num_rows + MIN_TRIES:
            candidate = self._build_candidate(source, position)
            num_rows = max(num_rows, candidate.index + 1)
            with no_exit(self._title):
                answer = self._sampler.choose(candidate)
            if answer is None:
                num_skipped += 1
            elif (index := self._check_answer(answer, candidate)) not in too_long:
                if task := _load_task(source, index, position):
                    return task, _Choice(index, position + 1, num_skipped)
                too_long.add(index)
                advice = f"Row {index}, which it has chosen, is too long"
            position += 1
        raise InputError(
            f"rl.sampler: {self._title} has chosen no usable row of {source.title} in "
            f"{position - first_position} tries. {advice}."
        )

    def _build_candidate(self, source: Source, position: int) -> Candidate:
        assert source.table
        seed = derive_seed(self._rl.seed, "sampler", source.name, position)
        if source.stream:
            chunk, index_in_chunk, index = source.stream.locate(position)
            return Candidate(source.name, index, chunk.row(index_in_chunk), None, self._step, seed)
        index = int(source.select_row(position))
        rows = _TableRows(source.table)
        return Candidate(source.name, index, source.table.row(index), rows, self._step, seed)

    def _check_answer(self, answer: object, candidate: Candidate) -> int:
        start = f"rl.sampler: {self._title} has chosen {answer!r:.80}"
        if isinstance(answer, bool) or not isinstance(answer, int | np.integer):
            raise InputError(f"{start}. choose() must return a row's index as an int, or None.")
        index = int(answer)
        if candidate.rows is None and index != candidate.index:
            raise InputError(
                f"{start}, but a stream is read in its order. Return candidate.index or None."
            )
        if candidate.rows is not None and not 0 <= index < len(candidate.rows):
            raise InputError(f"{start}, and the indices are 0 to {len(candidate.rows) - 1}.")
        return index

    def _forget_choices(self, is_obsolete: Callable[[int], bool]) -> None:
        for number in list(filter(is_obsolete, self._choices)):
            del self._choices[number]
            self._chosen_tasks.pop(number, None)

    def finish_batch(self, groups: Iterable[Group], has_signal: Callable[[Group], bool]) -> Metrics:
        """Tells the sampler the step's results, and returns the metrics. This is a collective.

        Args:
            groups: This rank's groups that the step has examined, also those that it has dropped.
            has_signal: Says whether a group's rewards teach anything.
        """
        local_results = {}
        for group in groups:
            number = group.task.batch_id * self._groups_per_step + group.task.task_id
            if number in self._choices:
                local_results[number] = self._build_result(number, group, has_signal(group))
        ranks = collectives.all_gather_objects([(self._choices, local_results)])
        self._check_agreement([choices for choices, _ in ranks])
        by_number = {number: each for _, results in ranks for number, each in results.items()}
        results = [by_number[number] for number in sorted(by_number)]

        passed = [flag for result in results for flag in result.passed]
        metrics: Metrics = {
            "tasks/skipped": sum(self._choices[number].num_skipped for number in by_number),
            "tasks/pass_rate": sum(passed) / len(passed) if passed else math.nan,
        }
        for result in results:
            if result.ok and self._pass_rates:
                self._pass_rates[result.source].add(result)
        if update := getattr(self._sampler, "update", None):
            with no_exit(self._title):
                update(results)
        last_number = max(by_number, default=-1)
        self._forget_choices(lambda number: number <= last_number)
        self._unwritten_groups += len(results)
        self._step += 1
        return metrics

    def _build_result(self, number: int, group: Group, has_signal: bool) -> GroupResult:
        source = self._row_sources[group.source]
        index = self._choices[number].row_index
        if not group.status.ok:
            return GroupResult(source.name, index, self._step, False, [], [], False)
        rewards = [episode_reward(each) for each in group.episodes if not each[-1].failure]
        graded = [float(reward) for reward in rewards if reward is not None]
        passed = find_passed_samples(group, source, self._rl.eval)
        return GroupResult(source.name, index, self._step, True, graded, passed, has_signal)

    def _check_agreement(self, choices_by_rank: Sequence[dict[int, _Choice]]) -> None:
        first = choices_by_rank[0]
        for rank, choices in enumerate(choices_by_rank):
            if choices != first:
                raise InputError(
                    f"rl.sampler: in step {self._step}, {self._title} has chosen other rows on "
                    f"rank {rank} than on rank 0. Take its random numbers from candidate.seed, and "
                    "let it depend on nothing but its arguments and its own state."
                )

    def write_pass_rates(self, may_wait: bool = False) -> None:
        """Brings pass_rates.jsonl up to date. The first rank calls it.

        With `may_wait`, a long file stays as it is until enough of it has changed.
        """
        if self._written_lines is not None:
            is_costly = self._written_lines > MAX_LINES_PER_GROUP * self._unwritten_groups
            if not self._unwritten_groups or (may_wait and is_costly):
                return
        sources = list(self._pass_rates.values())
        write_pass_rates(Path(self._rl.output_dir).expanduser(), sources)
        self._written_lines = sum(source.count_seen_rows() for source in sources)
        self._unwritten_groups = 0

    def save(self, folder: Path) -> None:
        """Writes its file of a checkpoint. The first rank calls it.

        A rollout that a signal has ended may have changed the sampler's state. That does no harm,
        because the choices that it has made meanwhile are saved with it.
        """
        try:
            sampler_state = self._pickle_sampler()
        except InputError as error:
            warn_once(f"{error} A resumed run will lack it.")
            sampler_state = None
        state = {
            "sampler": self._title,
            "state": sampler_state,
            "choices": {number: tuple(choice) for number, choice in self._choices.items()},
            "pass_rates": {name: rates.state_dict() for name, rates in self._pass_rates.items()},
        }
        with (folder / STATE_FILE).open("wb") as file:
            pickle.dump(state, file)

    def restore(self, folder: Path, step: int) -> bool:
        """Continues from a checkpoint. Returns True if its unfinished groups keep their rows."""
        self._step = step + 1
        path = folder / STATE_FILE
        state = pickle.loads(path.read_bytes()) if path.exists() else {}
        if state:
            for name, rates in self._pass_rates.items():
                rates.load_state_dict(state["pass_rates"][name])
        is_same_sampler = state.get("sampler") == self._title
        if is_same_sampler:
            self._choices = {number: _Choice(*each) for number, each in state["choices"].items()}
        owner = find_state_owner(self._sampler)
        if owner is not None and is_same_sampler and state["state"] is not None:
            owner.load_state_dict(unpickle_state(self._title, state["state"]))
        elif owner is not None:
            warn_once(f"The checkpoint has no state of {self._title}, which starts anew.")
        return is_same_sampler

    def _pickle_sampler(self) -> bytes | None:
        owner = find_state_owner(self._sampler)
        if owner is None:
            return None
        try:
            return pickle_state(owner.state_dict())
        except Exception as error:
            raise InputError(
                f"rl.sampler: the state of {self._title} cannot be saved: {first_line(error)}."
            ) from error


def _load_task(source: Source, index: int, position: int) -> Task | None:
    """A stream finds a row by its position, which counts on across passes."""
    assert source.table
    if source.stream:
        return source.get_task(position)
    return source.get_row_task(index)
