"""The training loop."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist
from tqdm.auto import tqdm

from ..config import Config, read_config
from ..data.locate import Data
from ..errors import InputError
from . import ranks
from .callbacks import Callback, RunState
from .engine import keep_freed_memory
from .job import Job
from .metrics import eval_metrics, samples, step_metrics
from .models import Models
from .rollouts import start_rollouts
from .run_folder import RunFolder
from .sources import Given
from .update import Updater

logger = logging.getLogger(__name__)

DEFAULT_MICRO_BATCH_TOKENS = {"cuda": 10240, "cpu": 2048}
PROGRESS = (
    ("reward", "reward/mean", ".3f"),
    ("eval", "eval/reward", ".3f"),
    ("tokens/s", "rollout/tokens_per_s", ",.0f"),
)
EVENTS = [name for name in vars(Callback) if name.startswith("on_")]


class Trainer:
    """`config` is a path or a dict. The keyword arguments replace what it names, and may be objects.

    Building a trainer checks the config and the data; `train` loads the weights.
    """

    def __init__(
        self,
        config: str | os.PathLike[str] | Mapping[str, Any] | Config,
        *,
        model: Any = None,
        tokenizer: Any = None,
        data: Data | None = None,
        eval_data: Data | None = None,
        reward: Any = None,
        workflow: Any = None,
        env: Any = None,
        tools: Sequence[Callable[..., Any]] | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        config = config if isinstance(config, Config) else read_config(config)
        self._job = Job(config, model, tokenizer, Given(data, eval_data, reward, workflow, env, tools))
        self._rl, self._folder, self._callbacks = config.rl, RunFolder(config.rl.output_dir), list(callbacks)
        for callback in self._callbacks:
            if isinstance(callback, type) or not any(hasattr(callback, event) for event in EVENTS):
                raise InputError(f"A callback is an object with some of {', '.join(EVENTS)}; got {callback!r:.80}.")

    def describe(self) -> str:
        """The rows, the columns and the first prompts, as the model and the reward will see them."""
        return self._job.describe()

    def train(self) -> list[dict[str, float]]:
        """Runs all steps, writes `final/`, and returns what went to metrics.jsonl. All ranks call it."""
        rl, evaluates = self._rl, any(source.eval_tasks for source in self._job.sources)
        history, shown = list[dict[str, float]](), dict[str, str]()
        with ExitStack() as stack:
            state = self._start(stack)
            bar = stack.enter_context(tqdm(total=rl.steps, unit="step", disable=state.rank != 0, smoothing=0.1))
            for step in range(0 if evaluates else 1, rl.steps + 1):
                state.step, state.metrics = step, {"step": step}
                rows = self._step(state) if state.step else []
                is_last = self._is_last(state)
                try:
                    if evaluates and (is_last or state.step % rl.eval.every == 0):
                        self._evaluate(state)
                        is_last = self._is_last(state)
                    if is_last:
                        self._save(state)
                finally:
                    history.append(state.metrics)
                    if state.rank == 0:
                        self._folder.log(state.metrics, rows)
                for label, key, form in PROGRESS:
                    shown |= {label: format(state.metrics[key], form)} if key in state.metrics else {}
                bar.set_postfix(shown, refresh=False)
                bar.update() if state.step else bar.reset()
                if is_last:
                    break
        logger.info("The trained model is in %s", self._folder.final)
        return history

    def _start(self, stack: ExitStack) -> RunState:
        job, rl, device = self._job, self._rl, self._job.device
        ranks.join(device)
        self._warned_of_truncation = False
        if dist.get_rank() == 0:
            self._folder.start(job.resolved_config())
        logger.info("%s", job.describe(examples=0))
        if rl.checkpoint.every is not None:
            logger.warning("rl.checkpoint has no effect: this version writes only final/, at the end.")
        if device.type == "cpu":
            keep_freed_memory()
        self._models = Models(job)
        self._rollout, self._collector = start_rollouts(job, self._models, stack)
        budget = rl.micro_batch_tokens or DEFAULT_MICRO_BATCH_TOKENS[device.type]
        self._update = Updater(self._models, job.algorithm, job.batching, budget)
        return RunState(dist.get_rank())

    def _step(self, state: RunState) -> list[dict[str, Any]]:
        """Returns the rows for samples.jsonl."""
        job, rl, version = self._job, self._rl, state.step - 1
        start, work_before = ranks.now(), self._rollout.stats.copy()
        groups, dropped = self._collector.next_step()
        collected, work = ranks.now(), ranks.exchange([self._rollout.stats - work_before])
        experiences = [experience for group in groups for episode in group.episodes for experience in episode]
        state.metrics |= step_metrics(groups, dropped, job.sources, version)
        self._call("on_rollout", state, experiences)
        state.metrics |= self._update([group.episodes for group in groups], version)
        self._rollout.sync_weights(state.step)
        end = ranks.now()
        state.metrics |= {
            "time/step": end - start,
            "time/rollout": collected - start,
            "time/train": end - collected,
            "time/flip": self._collector.flip_seconds,
            "rollout/tokens_per_s": sum(len(e.logprobs) for e in experiences) / (collected - start),
            "rollout/decode_steps": max(each["decode_steps"] for each in work),
            "rollout/prefill_tokens": sum(each["prefill_tokens"] for each in work),
        }
        if state.metrics["response/truncated"] >= 0.9 and not self._warned_of_truncation:
            self._warned_of_truncation = True
            logger.warning(
                "%.0f%% of step %d's responses were cut off at %d tokens. Raise rl.sampling.max_new_tokens if they "
                "need more room.", 100 * state.metrics["response/truncated"], state.step, rl.sampling.max_new_tokens,
            )  # fmt: skip
        self._call("on_step", state)
        return list(samples(state.step, groups[: rl.logged_groups], job.sources, job.vocabulary))

    def _evaluate(self, state: RunState) -> None:
        start = ranks.now()
        state.metrics |= eval_metrics(self._collector.evaluate(), self._job.sources) | {
            "time/eval": ranks.now() - start
        }
        self._call("on_evaluation", state)

    def _save(self, state: RunState) -> None:
        self._models.save(self._folder.final)
        self._call("on_save", state, self._folder.final)

    def _is_last(self, state: RunState) -> bool:
        return any(ranks.exchange([state.should_stop or state.step == self._rl.steps]))

    def _call(self, event: str, *arguments: Any) -> None:
        for callback in self._callbacks:
            if hasattr(callback, event):
                getattr(callback, event)(*arguments)
