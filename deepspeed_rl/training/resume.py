"""Everything that a run needs to go on, into a checkpoint and back. All ranks call these together."""

import logging
import pickle
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ..errors import InputError
from ..output import files, identity, integrity
from ..output.checkpoints import Checkpoint
from ..output.folder import ELSEWHERE, Found, RunFolder
from . import ranks
from .collector import Collector
from .engine_state import load_engine, save_engine
from .job import Job
from .models import Models
from .update import Updater
from .user_state import UserState
from .watch import RankFailed, Watch

logger = logging.getLogger(__name__)


def check_shared(folder: Path) -> None:
    probe = folder / ranks.on_first(lambda: f".{uuid.uuid4().hex}.partial")
    ranks.on_first(probe.touch)
    seen = ranks.exchange([probe.exists()])
    ranks.on_first(probe.unlink)
    if not all(seen):
        raise InputError(
            f"Rank {seen.index(False)} does not see the first rank's {folder}. Put rl.output_dir on a file system that "
            "all machines share, or set rl.checkpoint.keep to 0."
        )


def check_weights(found: Found, models: Models, folder: Path) -> None:
    """A model that was trained in place may come back as it is, unless the run needs it as it was."""
    known = [found.start_weights]
    if found.checkpoint and not models.needs_start_weights:
        known.append(found.checkpoint.manifest["weights"])
    if found.start_weights and models.start_weights not in known:
        raise InputError(
            f"{folder} already holds a run that started from other weights. Give it those. Or: {ELSEWHERE}"
        )


class Checkpointer:
    def __init__(
        self, job: Job, folder: RunFolder, models: Models, collector: Collector, updater: Updater, users: UserState,
        watch: Watch,
    ) -> None:  # fmt: skip
        self._users = users
        self._job, self._folder, self._models = job, folder, models
        self._collector, self._updater, self._watch = collector, updater, watch
        self.step = 0  # of the latest checkpoint

    def is_due(self, rows: Sequence[dict[str, float]]) -> bool:
        """After the last of these rows. An evaluation that beats all that are kept is worth one too."""
        checkpoints, step, every = self._folder.checkpoints, int(rows[-1]["step"]), self._job.config.rl.checkpoint.every
        if every and step % every == 0:
            return True
        return "time/eval" in rows[-1] and ranks.on_first(
            lambda: checkpoints.best(rows, [*checkpoints.steps(), step]) == step
        )

    def save(self, rows: Sequence[dict[str, float]], user_state: dict[str, Any], is_last: bool) -> bool:
        """Of the step of the last row. Returns whether there was anything to do."""
        rl, checkpoints, step = self._job.config.rl, self._folder.checkpoints, int(rows[-1]["step"])
        if not rl.checkpoint.keep or step == self.step:
            return False
        with self._writing(step):
            ranks.on_first(lambda: checkpoints.begin(step))
            path = files.partial(checkpoints.path(step))
            (path / "groups").mkdir(exist_ok=True)
            for index, data in self._collector.unfinished_groups():
                (path / "groups" / f"{index}.pkl").write_bytes(data)
                files.sync(path / "groups" / f"{index}.pkl")
            for name, engine in self._models.trained.items():
                save_engine(engine, path / name)
            own = list(path.glob(f"*/*zero_pp_rank_{dist.get_rank()}_*"))
            for each in own:  # only its writer can flush a remote file, and has it cached
                files.sync(each)
            checksums = dict(ranks.exchange(list(integrity.checksums(path, own).items())))
            user_states = ranks.exchange([user_state])
            if dist.get_rank() == 0:
                (path / "random.pkl").write_bytes(pickle.dumps(user_states))
                self._folder.sync()
                manifest = {
                    "ranks": dist.get_world_size(),
                    "last_of": rl.steps if is_last else None,
                    "metrics": rows[-1],
                    "weights": self._models.weights(),
                    "token_budget": self._updater.token_budget,
                    "skipped_in_a_row": self._updater.skipped_in_a_row,
                    "tasks": self._collector.place(),
                    "settings": self._job.identity,
                }
                checkpoints.commit(step, manifest, rows, checksums)
        ranks.meet()
        self.step = step
        return True

    @contextmanager
    def _writing(self, step: int) -> Iterator[None]:
        """Removing a failed save breaks other ranks' writes, so the cause is settled first. Then each one clears up."""
        try:
            with files.writing(self._folder.checkpoints.path(step), is_shared=True):
                yield
        except Exception as error:
            self._watch.leave(error)
            self._folder.checkpoints.discard_unfinished()
            if (first := self._watch.failure) and first.rank != dist.get_rank():
                raise RankFailed(first.text) from error
            raise

    def restore(self, checkpoint: Checkpoint) -> None:
        manifest, path, job = checkpoint.manifest, checkpoint.path, self._job
        for name, engine in self._models.trained.items():
            load_engine(engine, path / name, manifest["ranks"])
        if ranks.on_first(self._models.weights) != manifest["weights"]:
            raise InputError(f"{path} has loaded as other weights than were saved. Resume with its config.json.")
        self._updater.skipped_in_a_row = manifest["skipped_in_a_row"]
        changes = identity.changes(manifest["settings"], job.identity)
        is_outdated = any(map(identity.SHAPE_ROLLOUTS.fullmatch, changes))
        groups = {} if is_outdated else {int(each.stem): each for each in path.glob("groups/*.pkl")}
        self._collector.restore(manifest["tasks"], {index: each.read_bytes for index, each in groups.items()})
        states = pickle.loads((path / "random.pkl").read_bytes())
        self._users.restore(states[dist.get_rank() % len(states)])
        if dist.get_rank() < len(states):
            self._users.restore_generators(states[dist.get_rank()])
        self.step = checkpoint.step
        logger.info("Resumed after step %d, from %s", checkpoint.step, path)
