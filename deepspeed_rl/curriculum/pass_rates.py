"""Sums up each row's results, and writes them to pass_rates.jsonl."""

import bisect
import json
import math
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from deepspeed_rl.curriculum.sampler import GroupResult
from deepspeed_rl.monitoring import files
from deepspeed_rl.workflows.sources import Source

PASS_RATES_FILE = "pass_rates.jsonl"
# Checkpoints store these records as they are.
_RECORD = np.dtype(
    [
        ("reward_sum", "<f8"),
        ("graded", "<u4"),
        ("samples", "<u4"),
        ("passed", "<u4"),
        ("groups", "<u4"),
        ("no_signal", "<u4"),
        ("last_step", "<u4"),
        ("last_samples", "<u4"),
        ("last_passed", "<u4"),
    ]
)
# Only so many records are Python objects at a time.
_CHUNK_ROWS = 4096


class PassRates:
    """The results of the rows of one source."""

    def __init__(self, source: Source) -> None:
        assert source.table
        self._name = source.name
        self._records = np.zeros(len(source.table), _RECORD)
        self._reward = source.reward
        self._locations = _RowLocations(source)

    def add(self, result: GroupResult) -> None:
        self._reserve(result.index)
        record = self._records[result.index]
        record["reward_sum"] += math.fsum(result.rewards)
        record["graded"] += len(result.rewards)
        record["samples"] += len(result.passed)
        record["passed"] += sum(result.passed)
        record["groups"] += 1
        record["no_signal"] += not result.has_signal
        record["last_step"] = result.step
        record["last_samples"] = len(result.passed)
        record["last_passed"] = sum(result.passed)

    def count_seen_rows(self) -> int:
        return int(np.count_nonzero(self._records["groups"]))

    def state_dict(self) -> dict[str, bytes]:
        """Returns the records of the rows that have had a group, and a bit for each row."""
        is_seen = self._records["groups"] > 0
        return {"seen": np.packbits(is_seen).tobytes(), "records": self._records[is_seen].tobytes()}

    def load_state_dict(self, state: dict[str, bytes]) -> None:
        indices = np.flatnonzero(np.unpackbits(np.frombuffer(state["seen"], np.uint8)))
        self._reserve(int(indices.max(initial=0)))
        self._records[indices] = np.frombuffer(state["records"], _RECORD)

    def iter_lines(self) -> Iterator[str]:
        """Yields a line of JSON for each row that has had a group. `json.dumps` is much slower."""
        name = json.dumps(self._name or None)
        seen = np.flatnonzero(self._records["groups"])
        has_only_ranks = self._has_only_ranks()
        for start in range(0, len(seen), _CHUNK_ROWS):
            indices = seen[start : start + _CHUNK_ROWS]
            records = self._records[indices].tolist()
            for index, record in zip(indices.tolist(), records, strict=True):
                reward_sum, graded, samples, passed, groups, no_signal, *last = record
                last_step, last_samples, last_passed = last
                mean_reward = "null" if has_only_ranks else _format_ratio(reward_sum, graded)
                yield (
                    f'{{"source": {name}, "index": {index}, {self._locations.format(index)}, '
                    f'"groups": {groups}, "no_signal": {no_signal}, "samples": {samples}, '
                    f'"mean_reward": {mean_reward}, '
                    f'"pass_rate": {_format_ratio(passed, samples)}, "last_step": {last_step}, '
                    f'"last_pass_rate": {_format_ratio(last_passed, last_samples)}}}\n'
                )

    def _has_only_ranks(self) -> bool:
        """True if the reward only ranks, and no workflow has added to any row's sum."""
        if not self._reward or not self._reward.is_rank():
            return False
        # A group's ranks always average 0.5, so any other sum holds a workflow's own rewards.
        mean_of_ranks = 0.5 * sum(self._reward.rank_weights.values())
        sums_of_ranks = mean_of_ranks * self._records["graded"]
        return np.allclose(self._records["reward_sum"], sums_of_ranks, rtol=1e-9)

    def _reserve(self, index: int) -> None:
        """A stream's number of rows is not known."""
        if index >= len(self._records):
            more = np.zeros(2 * index + 1 - len(self._records), _RECORD)
            self._records = np.concatenate([self._records, more])


def write_pass_rates(folder: Path, sources: Sequence[PassRates]) -> None:
    path = folder / PASS_RATES_FILE
    with files.explain_write_errors(path):
        files.write_lines(path, (line for source in sources for line in source.iter_lines()))


def _format_ratio(total: float, count: int) -> str:
    return repr(total / count) if count and math.isfinite(total) else "null"


class _RowLocations:
    """Finds where in the user's files a row lies. It reads only as far as it is asked."""

    def __init__(self, source: Source) -> None:
        assert source.table
        self._unread = source.table.iter_locations()
        first_prefix, _ = next(source.table.iter_locations())
        self._is_object = first_prefix.endswith("[")
        if source.stream:
            self._unread = source.stream.iter_locations()
        self._numbers = array("q")
        self._last_prefix = ""
        # Each file has the index of its first row, its name as JSON, and whether it has lines.
        self._starts: list[int] = []
        self._files: list[tuple[str, bool]] = []

    def format(self, index: int) -> str:
        """Returns the keys "file", "row" and "line" of a JSON object."""
        if self._is_object:
            return f'"file": null, "row": {index}, "line": null'
        while len(self._numbers) <= index:
            self._read_location()
        file_index = bisect.bisect_right(self._starts, index) - 1
        name, has_lines = self._files[file_index]
        line = self._numbers[index] if has_lines else "null"
        return f'"file": {name}, "row": {index - self._starts[file_index]}, "line": {line}'

    def _read_location(self) -> None:
        prefix, number = next(self._unread)
        # One file may be listed twice in a row.
        if prefix != self._last_prefix or number <= self._numbers[-1]:
            name, _, unit = prefix.rpartition(", ")
            self._starts.append(len(self._numbers))
            self._files.append((json.dumps(name), unit == "line "))
            self._last_prefix = prefix
        self._numbers.append(number)
