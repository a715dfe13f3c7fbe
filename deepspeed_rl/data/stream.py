"""Streams data that is too big to read at the start."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from deepspeed_rl.data.files import LocatedRows
from deepspeed_rl.data.tasks import TaskTable
from deepspeed_rl.errors import InputError
from deepspeed_rl.types import Task

CHUNK_ROWS = 256


class RowStream:
    """Reads rows in their order, one chunk at a time, and starts again when they end.

    Args:
        read: Returns a new iterator over all rows.
        build_table: Validates and tokenizes the rows of one chunk. It also gets the first
            chunk's table, once there is one.
        is_generated: Whether code yields the rows, which may then be others at each reading.

    Attributes:
        first: The first chunk, which stands in for all the data in the checks at start-up.
        on_chunk: If set, it gets each later chunk as it is read: its first index, and its rows.
        overlong: The indices in the data of the rows that have been skipped as too long.
    """

    _rows: LocatedRows
    _table: TaskTable
    _chunk_start: int
    _chunk_size: int
    # This is the index at which the data has last started again.
    _pass_start: int

    def __init__(
        self,
        read: Callable[[], LocatedRows],
        build_table: Callable[[LocatedRows, TaskTable | None], TaskTable],
        is_generated: bool,
    ) -> None:
        self.is_generated = is_generated
        self._read = read
        self._build_table = build_table
        self.on_chunk: Callable[[int, list[Any]], None] | None = None
        self._rewind(None)
        self.first = self._table
        self.overlong: set[int] = set()
        self._kept_tasks: dict[int, Task | None] | None = None

    def keep_tasks_from(self, first_index: int) -> None:
        """Keeps each task from this index on, so that it can come again without a new reading."""
        kept = self._kept_tasks or {}
        self._kept_tasks = {index: task for index, task in kept.items() if index >= first_index}

    def get_task(self, index: int) -> Task | None:
        """Returns None if the prompt is too long."""
        if self._kept_tasks and index in self._kept_tasks:
            return self._kept_tasks[index]
        table, index_in_table, index_in_data = self.locate(index)
        task = table.get(index_in_table)
        if task is None:
            self.overlong.add(index_in_data)
        if self._kept_tasks is not None:
            self._kept_tasks[index] = task
        return task

    def locate(self, index: int) -> tuple[TaskTable, int, int]:
        """Returns a row's chunk, its index in there, and its index in the data.

        An index before the current chunk is slow.
        """
        if index < self._chunk_start:
            self._rewind(self.first)
        while index >= self._chunk_start + self._chunk_size:
            self._chunk_start += self._chunk_size
            chunk = self._read_chunk()
            self._chunk_size = len(chunk)
            if self.on_chunk:
                self.on_chunk(self._chunk_start, [row for _, _, row in chunk])
            # A resumed run skips the earlier chunks without tokenizing them.
            if index < self._chunk_start + self._chunk_size:
                self._table = self._build_table(iter(chunk), self.first)
        return self._table, index - self._chunk_start, index - self._pass_start

    def iter_locations(self) -> Iterator[tuple[str, int]]:
        """Reads the data once more, from its start, and yields each row's location."""
        for prefix, number, _ in self._read():
            yield prefix, number

    def _rewind(self, first: TaskTable | None) -> None:
        self._rows = self._read()
        self._table = self._build_table(itertools.islice(self._rows, CHUNK_ROWS), first)
        self._chunk_start = 0
        self._pass_start = 0
        self._chunk_size = len(self._table)

    def _read_chunk(self) -> list[tuple[str, int, Any]]:
        chunk = list(itertools.islice(self._rows, CHUNK_ROWS))
        if not chunk:
            self._rows = self._read()
            self._pass_start = self._chunk_start
            chunk = list(itertools.islice(self._rows, CHUNK_ROWS))
        if not chunk:
            raise InputError(
                f"The stream has ended after {self._chunk_start} rows, and cannot be read again."
            )
        return chunk
