"""What users call."""

import os
import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ..config import Config, read_config
from ..data.locate import Data
from . import memory, ranks, standalone
from .callbacks import Callback, Callbacks
from .job import Job
from .loop import train
from .sources import Given
from .watch import watching


class Trainer:
    """`config` is a path or a dict. The keyword arguments replace what it names, and may be objects.

    Building a trainer checks the config and the data; its methods load the weights.
    """

    def __init__(
        self,
        config: str | os.PathLike[str] | Mapping[str, Any] | Config,
        *,
        model: Any = None,
        tokenizer: Any = None,
        data: Data | None = None,
        eval_data: Data | Mapping[str, Data] | None = None,
        reward: Any = None,
        workflow: Any = None,
        env: Any = None,
        tools: Sequence[Callable[..., Any]] | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        config = config if isinstance(config, Config) else read_config(config)
        self._job = Job(config, model, tokenizer, Given(data, eval_data, reward, workflow, env, tools))
        self._callbacks = Callbacks(callbacks)

    def describe(self) -> str:
        """The rows, the columns and the first prompts, as the model and the reward will see them; the memory plan."""
        return f"{self._job.describe()}\n\n{memory.preview(self._job, ranks.world_size())}"

    def train(self) -> list[dict[str, float]]:
        """Runs the steps that are left, writes `final/`, and returns metrics.jsonl's rows. All ranks call it.

        After Ctrl-C or SIGTERM it saves, and raises KeyboardInterrupt or SystemExit.
        """
        with watching(self._job.device) as watch, ExitStack() as stack:
            watch.patience = self._job.config.rl.rank_timeout
            history = train(self._job, self._callbacks, watch, stack)
        if watch.has_stopped:
            raise KeyboardInterrupt if watch.signal == signal.SIGINT else SystemExit(128 + watch.signal)
        return history

    def evaluate(self, checkpoint: int | str | None = None) -> dict[str, float]:
        """Of a checkpoint's step, "last", "best", or 0 for the model as it is given. All ranks call it.

        By default it is the last, if the run's folder has one of this model.
        """
        with watching(self._job.device) as watch, ExitStack() as stack:
            watch.patience = self._job.config.rl.rank_timeout
            return standalone.evaluate(self._job, checkpoint, self._callbacks, watch, stack)

    def export(self, checkpoint: int | str = "last") -> Path:
        """Writes a checkpoint's model for `from_pretrained`, and returns its folder. One process calls it."""
        return standalone.export(self._job, checkpoint)
