"""Saves everything that a run needs in order to continue, and restores it.

All ranks must call these functions and methods together.
"""

import functools
import logging
import pickle
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist

from deepspeed_rl.checkpoint import identity, integrity, saved_groups
from deepspeed_rl.checkpoint.changed_variables import warn_of_lost_changes
from deepspeed_rl.checkpoint.contents import RunContents
from deepspeed_rl.checkpoint.engine_state import load_engine, save_engine
from deepspeed_rl.checkpoint.progress import Progress
from deepspeed_rl.checkpoint.protocols import SavedModels, SavedStep
from deepspeed_rl.checkpoint.store import Checkpoint, Checkpoints
from deepspeed_rl.checkpoint.unpickling import alias_moved_files, unpickle
from deepspeed_rl.checkpoint.user_state import UserState
from deepspeed_rl.config.settings import Settings
from deepspeed_rl.distributed import collectives
from deepspeed_rl.distributed.heartbeat import Heartbeat, RankFailed
from deepspeed_rl.errors import InputError
from deepspeed_rl.monitoring import files
from deepspeed_rl.monitoring.folder import CHOOSE_ANOTHER_FOLDER
from deepspeed_rl.monitoring.logs import History

logger = logging.getLogger(__name__)

# These are part of the stored format. Each trained model has a folder of its name beside them.
GROUPS_FOLDER = "groups"
USER_STATE_FILE = "random.pkl"


def check_shared_folder(folder: Path) -> None:
    """Raises InputError unless every rank sees a file that rank 0 writes to `folder`."""
    probe_name = collectives.run_on_rank0(lambda: f".{uuid.uuid4().hex}.partial")
    probe = folder / probe_name
    collectives.run_on_rank0(probe.touch)
    is_visible = collectives.all_gather_objects([probe.exists()])
    collectives.run_on_rank0(probe.unlink)
    if not all(is_visible):
        raise InputError(
            f"Rank {is_visible.index(False)} does not see the first rank's {folder}. "
            "Put rl.output_dir on a file system that all machines share, "
            "or set rl.checkpoint.keep to 0."
        )


def check_initial_weights(progress: Progress, models: SavedModels, folder: Path) -> None:
    """Raises InputError if the run in `folder` started from other weights than `models` have."""
    if not progress.start_weights:
        return
    accepted = [progress.start_weights]
    # A model that was trained in place may be passed again, unless the run needs its old weights.
    if progress.checkpoint and not models.needs_initial_weights:
        accepted.append(progress.checkpoint.manifest["weights"])
    if models.initial_fingerprint not in accepted:
        raise InputError(
            f"{folder} already holds a run that started from other weights. "
            f"Give it those. Or: {CHOOSE_ANOTHER_FOLDER}"
        )


class Checkpointer:
    """Decides when a checkpoint is due, writes it, and restores a run from one.

    Attributes:
        step: The step of the latest checkpoint that was saved or restored, or 0.
    """

    def __init__(
        self,
        rl: Settings,
        run_identity: dict[str, Any],
        contents: RunContents,
        checkpoints: Checkpoints,
        step: SavedStep,
        heartbeat: Heartbeat,
    ) -> None:
        self._rl = rl
        self._run_identity = run_identity
        self._contents = contents
        self._checkpoints = checkpoints
        self._heartbeat = heartbeat
        self._models = step.models
        self._batch_source = step.batch_source
        self._micro_batch_tokens = step.limits.micro_batch_tokens
        self.step = 0

    def is_due(self, history: History) -> bool:
        """Returns True if the last step in `history` is on schedule, or has the best evaluation."""
        step = int(history[-1]["step"])
        interval = self._rl.checkpoint.every
        if interval and step % interval == 0:
            return True
        if "time/eval" not in history[-1]:
            return False

        def find_best_step() -> int | None:
            candidates = [*self._checkpoints.list_steps(), step]
            return self._checkpoints.find_best(history, candidates)

        return collectives.run_on_rank0(find_best_step) == step

    def save(self, history: History, user_state: dict[str, Any], is_last: bool) -> bool:
        """Saves the last step in `history`.

        Args:
            history: The metrics of each step so far.
            user_state: This rank's `UserState.snapshot()` from the end of that step.
            is_last: Whether the run ends with that step.

        Returns:
            False if checkpoints are off, or that step has one already.
        """
        step = int(history[-1]["step"])
        if not self._rl.checkpoint.keep or step == self.step:
            return False
        with self._clean_up_on_failure(step):
            collectives.run_on_rank0(lambda: self._checkpoints.begin(step))
            folder = files.get_partial_path(self._checkpoints.get_path(step))
            self._save_groups(folder / GROUPS_FOLDER)
            for learner in self._models.learners:
                save_engine(learner.engine, folder / learner.name)
            checksums = _sync_and_checksum_shards(folder)
            user_states = collectives.all_gather_objects([user_state])
            if dist.get_rank() == 0:
                (folder / USER_STATE_FILE).write_bytes(pickle.dumps(user_states))
                if sampled_tasks := self._batch_source.sampled_tasks:
                    sampled_tasks.save(folder)
                manifest = self._build_manifest(history, is_last)
                self._checkpoints.commit(step, manifest, history, checksums)
        collectives.barrier()
        self.step = step
        return True

    def restore(self, checkpoint: Checkpoint, user_state: UserState) -> None:
        """Loads the models, the position in the data, unfinished groups and users' state."""
        manifest = checkpoint.manifest
        for learner in self._models.learners:
            load_engine(learner.engine, checkpoint.path / learner.name, manifest["ranks"])
            learner.skipped_in_a_row = manifest["skipped_in_a_row"][learner.name]
        if collectives.run_on_rank0(self._models.compute_fingerprint) != manifest["weights"]:
            raise InputError(
                f"{checkpoint.path} has loaded as other weights than were saved. "
                "Resume with its config.json."
            )

        alias_moved_files(
            manifest["settings"].get(identity.USER_FILES_KEY, {}),
            self._run_identity[identity.USER_FILES_KEY],
        )
        sampled_tasks = self._batch_source.sampled_tasks
        has_same_rows = not sampled_tasks or sampled_tasks.restore(checkpoint.path, checkpoint.step)
        # Saved groups are dropped if the new settings would have rolled them out differently.
        group_readers = {}
        changes = identity.find_changes(manifest["settings"], self._run_identity)
        if has_same_rows and not any(identity.AFFECTS_ROLLOUTS.fullmatch(key) for key in changes):
            for path in (checkpoint.path / GROUPS_FOLDER).glob("*.pkl"):
                group_readers[int(path.stem)] = functools.partial(
                    saved_groups.read_group, path, self._rl.sampling.temperature
                )
        self._batch_source.restore(manifest["tasks"], group_readers)
        self._batch_source.sync_weights(checkpoint.step)

        states_by_rank = unpickle((checkpoint.path / USER_STATE_FILE).read_bytes())
        user_state.restore(states_by_rank, dist.get_rank())
        if dist.get_rank() == 0:
            warn_of_lost_changes(manifest.get("unsaved_changes", ()))
        self.step = checkpoint.step
        logger.info("Resumed after step %d, from %s", checkpoint.step, checkpoint.path)

    def _save_groups(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        for group_index, result, calls in self._batch_source.list_unfinished_groups():
            path = folder / f"{group_index}.pkl"
            path.write_bytes(saved_groups.encode_group(result, calls))
            files.sync_path(path)

    def _build_manifest(self, history: History, is_last: bool) -> dict[str, Any]:
        skipped = {learner.name: learner.skipped_in_a_row for learner in self._models.learners}
        tasks = self._batch_source.state_dict()
        return {
            "ranks": dist.get_world_size(),
            "last_of": self._rl.steps if is_last else None,
            "metrics": history[-1],
            "weights": self._models.compute_fingerprint(),
            "aligned_parameters": self._models.is_aligned,
            "undecayed": self._models.undecayed,
            "token_budget": self._micro_batch_tokens,
            "skipped_in_a_row": skipped,
            "tasks": tasks,
            "unsaved_changes": self._contents.list_unsaved_changes(),
            "settings": self._run_identity | self._contents.hash_inputs(tasks["rows"]),
        }

    @contextmanager
    def _clean_up_on_failure(self, step: int) -> Iterator[None]:
        try:
            with files.explain_write_errors(self._checkpoints.get_path(step), is_shared=True):
                yield
        except Exception as error:
            # Removing the folder breaks other ranks' writes, so all agree on the cause first.
            self._heartbeat.shut_down(error)
            self._checkpoints.discard_unfinished()
            failure = self._heartbeat.failure
            if failure and failure.rank != dist.get_rank():
                raise RankFailed(failure.text) from error
            raise


def _sync_and_checksum_shards(folder: Path) -> dict[str, int]:
    """Flushes this rank's ZeRO files to the disk, and returns the checksums of all ranks' files."""
    # On a network file system only the writer can flush a file, and only it has the file cached.
    paths = list(folder.glob(f"*/*zero_pp_rank_{dist.get_rank()}_*"))
    for path in paths:
        files.sync_path(path)
    local_checksums = integrity.compute_checksums(folder, paths)
    return dict(collectives.all_gather_objects(list(local_checksums.items())))
