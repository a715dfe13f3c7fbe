"""The part of a run's identity that its settings do not show: its rows, its models and its code."""

import contextlib
import dataclasses
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from deepspeed_rl.checkpoint import model_hashes
from deepspeed_rl.checkpoint.changed_variables import list_changed_variables
from deepspeed_rl.checkpoint.code_hashes import hash_user_object, hash_value
from deepspeed_rl.checkpoint.file_hashes import FileHasher, hash_texts
from deepspeed_rl.checkpoint.identity import (
    FILE_HASHES_KEY,
    FIXED_PREFIX,
    OBSERVERS_PREFIX,
    ROLLOUTS_PREFIX,
    SCORES_PREFIX,
    UPDATES_PREFIX,
)
from deepspeed_rl.checkpoint.row_hashes import StreamHasher, hash_table
from deepspeed_rl.config.reading import Config
from deepspeed_rl.model.inference_model import find_language_model
from deepspeed_rl.model.io.loading import ModelSource
from deepspeed_rl.plugins import find_named_path, get_object_name
from deepspeed_rl.redaction import iter_leaves
from deepspeed_rl.rewards.reward import parse_reward_entries
from deepspeed_rl.stateful import find_state_owner
from deepspeed_rl.workflows.sources import Source

# A run changes objects in memory, such as a reward's counter, and that is no edit by the user.
# This maps an entry's key and its value after a run in this process to its value before that run.
_values_before_runs: dict[tuple[str, str], object] = {}
_NAMED_FILE_ENDING = ", which your code names,"
# The settings within these blocks go to users' code.
_ARGUMENT = re.compile(r"(^|\.)(workflow_)?args\.")


class RunContents:
    """Computes entries of a run's identity. Only rank 0 does, since that reads all the data.

    Args:
        config: The run's config.
        model_source: The policy.
        dtype: The precision that it trains in.
        sources: The sources of tasks.
        user_code: The user's rewards, workflows, tools and so on.
        rollout_callbacks: The callbacks with `on_rollout`, which may change what is trained on.
        observers: The other callbacks.
    """

    def __init__(
        self,
        config: Config,
        model_source: ModelSource,
        dtype: torch.dtype,
        sources: Sequence[Source],
        user_code: Sequence[object],
        rollout_callbacks: Sequence[object],
        observers: Sequence[object],
    ) -> None:
        self._config = config
        self._model_source = model_source
        self._dtype = dtype
        self._sources = sources
        self._user_code = user_code
        self._rollout_callbacks = rollout_callbacks
        self._observers = observers
        self._file_hasher = FileHasher()
        self._stream_hashers: dict[int, StreamHasher] = {}
        self._objects_at_start: dict[str, object] = {}
        self._stateless_at_start: dict[str, object] = {}
        self._named_files: set[str] = set()
        # This has the time of the last change of each of these files, at the start of the run.
        self._named_file_times: dict[str, int | None] = {}

    def hash_all(self, stored: Mapping[str, Any], manifest: Mapping[str, Any]) -> dict[str, object]:
        """Returns all entries, at the start of a run.

        Args:
            stored: The identity in the run's folder, which is empty for a new run.
            manifest: That of the last checkpoint, which is empty if there is none.
        """
        self._file_hasher = FileHasher(stored.get(FILE_HASHES_KEY))
        entries = self._hash_objects()
        for key, value in entries.items():
            before = _values_before_runs.get((key, repr(value)), value)
            # Weights that an earlier run has trained are where any other run starts.
            is_other_run = key.startswith(FIXED_PREFIX) and stored.get(key) != before
            if stored.get(key) != value and not is_other_run:
                entries[key] = before
        self._objects_at_start = dict(entries)
        self._stateless_at_start = self._hash_stateless_code()
        entries |= model_hashes.hash_tokenizer(self._model_source.tokenizer)
        if self._model_source.images:
            entries |= model_hashes.hash_image_processor(self._model_source.images.processor)
        for index, source in enumerate(self._sources):
            entries |= self._hash_source(index, source)
        self._named_files.update(_find_files_in_arguments(self._config))
        self._named_file_times = {path: _read_change_time(path) for path in self._named_files}
        if manifest:
            entries |= self._hash_streams(manifest["tasks"]["rows"])
            # Only a checkpoint knows which files the code reads, and does not write.
            hashes = self._hash_named_files()
            for key, value in manifest["settings"].items():
                if value and key.endswith(_NAMED_FILE_ENDING):
                    entries[key] = hashes.get(key, "gone")
        return entries | self.hash_model_files()

    def hash_inputs(self, drawn_rows: Sequence[int]) -> dict[str, object]:
        """Returns a checkpoint's own entries, given the number of rows drawn from each source."""
        entries = self._hash_streams(drawn_rows) | self._hash_named_files()
        return entries | {FILE_HASHES_KEY: self._file_hasher.hashes}

    def list_unsaved_changes(self) -> list[str]:
        """Returns the titles of the variables that this run has changed, and does not save."""
        return list_changed_variables(self._stateless_at_start, self._hash_stateless_code())

    def _hash_stateless_code(self) -> dict[str, object]:
        code = [*self._user_code, *self._rollout_callbacks]
        stateless = [target for target in code if find_state_owner(target) is None]
        # Rollouts under way may change a container while it is read.
        with contextlib.suppress(RuntimeError):
            return _hash_code(stateless, ROLLOUTS_PREFIX, "functions and classes", set())
        return {}

    def _hash_named_files(self) -> dict[str, object]:
        """Hashes the files that users' code names.

        One that has changed in this run is output. Its None replaces any hash from the run's start.
        """
        paths_by_name: dict[str, list[str]] = {}
        for path, change_time in sorted(self._named_file_times.items()):
            paths = paths_by_name.setdefault(os.path.basename(path), [])
            if change_time is not None and change_time == _read_change_time(path):
                paths.append(path)
        entries: dict[str, object] = {}
        for name, paths in paths_by_name.items():
            key = f"{ROLLOUTS_PREFIX}the file {name}{_NAMED_FILE_ENDING}"
            entries[key] = self._file_hasher.hash_files(paths, name) if paths else None
        return entries

    def _hash_streams(self, drawn_rows: Sequence[int]) -> dict[str, object]:
        entries: dict[str, object] = {}
        for index, num_drawn in enumerate(drawn_rows):
            hasher = self._stream_hashers.get(index)
            stream = self._sources[index].stream if hasher else None
            if hasher and stream:
                if num_drawn > hasher.num_rows:
                    # A resumed run would read past these rows anyway.
                    stream.locate(num_drawn - 1)
                entries |= hasher.list_hashes(num_drawn, stream.is_generated)
        return entries

    def hash_model_files(self) -> dict[str, object]:
        """Returns the entries for all models that have names, as far as they are downloaded."""
        entries = hash_base_model(self._config, self._model_source, self._file_hasher)
        for name, title, is_fixed in self._list_other_models():
            path = self._config.model_path(name)
            entries |= model_hashes.hash_model_files(path, title, is_fixed, self._file_hasher)
        return entries | {FILE_HASHES_KEY: self._file_hasher.hashes}

    def remember_changes(self) -> None:
        """Notes what the run itself has changed in the user's objects. Call it when a run ends."""
        if not self._objects_at_start:
            return
        # After a fault of the device, this must not hide the run's own error.
        with contextlib.suppress(RuntimeError):
            for key, value in self._hash_objects().items():
                before = self._objects_at_start.get(key, value)
                if before != value:
                    _values_before_runs[key, repr(value)] = before

    def _hash_objects(self) -> dict[str, object]:
        entries = _hash_code(
            self._user_code, ROLLOUTS_PREFIX, "functions and classes", self._named_files
        )
        entries |= _hash_code(
            self._rollout_callbacks, UPDATES_PREFIX, "callbacks with on_rollout", self._named_files
        )
        entries |= _hash_code(self._observers, OBSERVERS_PREFIX, "callbacks", None)
        if self._model_source.is_object:
            rl = self._config.rl
            model = find_language_model(self._model_source.source)
            entries |= model_hashes.hash_model_object(model, self._dtype, rl)
        source = self._model_source
        for role, given in ("reference", source.reference), ("teacher", source.teacher):
            if given is not None and not isinstance(given, str):
                entries |= model_hashes.hash_given_model(given, role, self._dtype)
        return entries

    def _hash_source(self, index: int, source: Source) -> dict[str, object]:
        set_hashes = []
        for name, tasks in source.iter_held_out():
            # An image's key is a hash of its file.
            rows = [(task.row, [image.key for image in task.images]) for task in tasks]
            set_hashes += [name, hash_value(rows)]
        for table in source.iter_held_out_image_tables():
            set_hashes.append(hash_value(hash_table(table, source.title, self._file_hasher)))
        entries: dict[str, object] = {
            f"{SCORES_PREFIX}the evaluation data of {source.title}": hash_texts(set_hashes)
        }
        if source.stream:
            if index not in self._stream_hashers:
                hasher = StreamHasher(source.stream.first, source.title)
                source.stream.on_chunk = hasher.add_chunk
                self._stream_hashers[index] = hasher
        elif source.table:
            entries |= hash_table(source.table, source.title, self._file_hasher)
        return entries

    def _list_other_models(self) -> Iterator[tuple[str, str, bool]]:
        """Yields each model's name, its title, and whether its weights must not change."""
        rl = self._config.rl
        if rl.algorithm.teacher_model and isinstance(self._model_source.teacher, str):
            yield rl.algorithm.teacher_model, "the teacher", True
        if rl.algorithm.reference:
            yield rl.algorithm.reference, "the reference", True
        if rl.algorithm.critic.model:
            yield rl.algorithm.critic.model, "the critic", True
        for name, settings in rl.auxiliary_models.items():
            if not settings.base_url:
                yield settings.model, f"the auxiliary model {name!r}", False
        for source in self._sources:
            if not source.reward:
                continue
            entries = parse_reward_entries(source.reward_spec)
            for label, entry in zip(source.reward.weights, entries, strict=True):
                if entry.name == "reward_model":
                    yield entry.args["model"], f"the reward {label} of {source.title}", False


def hash_base_model(
    config: Config, model_source: ModelSource, file_hasher: FileHasher
) -> dict[str, object]:
    """Returns the entries for the files of the policy, and of the adapter that it starts from."""
    entries: dict[str, object] = {}
    if not model_source.is_object:
        entries |= model_hashes.hash_model_files(model_source.name, "the model", True, file_hasher)
    lora = config.rl.lora
    if lora and lora.adapter:
        path = config.model_path(lora.adapter)
        entries |= model_hashes.hash_model_files(
            path, "the starting adapter", True, file_hasher, is_adapter=True
        )
    return entries


def _find_files_in_arguments(config: Config) -> Iterator[str]:
    for key, value in iter_leaves(dataclasses.asdict(config.rl)):
        is_argument = isinstance(value, str) and _ARGUMENT.search(key)
        if is_argument and (path := find_named_path(value, [config.folder])):
            yield os.path.abspath(path)


def _read_change_time(path: str) -> int | None:
    try:
        return os.stat(path).st_ctime_ns
    except OSError:
        return None


def _hash_code(
    objects: Sequence[object], prefix: str, plural: str, named_files: set[str] | None
) -> dict[str, object]:
    """Adds the files that the code names to `named_files`. With None, only the code counts."""
    hashes: dict[str, object] = {}
    name_counts: Counter[str] = Counter()
    # One object may serve several sources.
    for target in {id(target): target for target in objects}.values():
        name = get_object_name(target)
        name_counts[name] += 1
        title = f"{name} {name_counts[name]}".removesuffix(" 1")
        hashes |= hash_user_object(target, title, named_files is not None, named_files)
    if hashes:
        # Code is hashed as bytecode, so this explains why all of it differs.
        hashes[f"the Python version of your {plural}"] = list(sys.version_info[:2])
    hashes[f"the list of your {plural}"] = sorted(name_counts.elements())
    return {f"{prefix}{title}": value for title, value in hashes.items()}
