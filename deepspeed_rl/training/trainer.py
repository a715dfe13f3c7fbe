"""The training loop."""

import logging
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from tqdm.auto import tqdm

from ..config import Config, read_config
from ..data import task_order
from ..experience import Experience, ExperienceId, Task
from ..model import zero
from ..model.compatibility import UnsupportedModel, check_causal, check_packed
from ..model.limits import ModelLimits
from ..model.loading import copy_to_cpu, load_model, save_model
from ..model.policy import Policy
from ..model.twin import language_model
from ..rollout import HybridEngineRollout
from ..rollout.adapter import BatchAdapter
from ..rollout.hf import HFRollout
from ..rollout.streaming import StreamingEngine
from ..seeds import derive_seed
from ..workflows import ModelHandle, SingleTurn, run_workflows
from . import ranks
from .deepspeed_config import dtype_of
from .engine import build_engine, keep_freed_memory
from .job import Data, Job
from .run_folder import RunFolder
from .update import Updater

logger = logging.getLogger(__name__)

DEFAULT_MICRO_BATCH_TOKENS = {"cuda": 10240, "cpu": 2048}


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
        reward: str | Callable[..., Any] | None = None,
    ) -> None:
        config = config if isinstance(config, Config) else read_config(config)
        self._job = Job(config, model, tokenizer, data, eval_data, reward)
        self._rl, self._folder = config.rl, RunFolder(config.rl.output_dir)

    def describe(self) -> str:
        """The rows, the columns and the first prompts, as the model and the reward will see them."""
        return self._job.describe()

    def train(self) -> list[dict[str, float]]:
        """Runs all steps, writes `final/`, and returns what went to metrics.jsonl. All ranks call it."""
        self._start()
        rl, history = self._rl, []

        def log(metrics: dict[str, float], samples: Sequence[dict[str, Any]] = ()) -> None:
            history.append(metrics)
            if self._is_first_rank:
                self._folder.log(metrics, samples)

        try:
            if self._job.eval_tasks:
                log({"step": 0} | self._evaluate(0))
            with tqdm(total=rl.steps, unit="step", disable=not self._is_first_rank, smoothing=0.1) as bar:
                shown: dict[str, str] = {}
                for step in range(1, rl.steps + 1):
                    metrics, samples = self._step(step)
                    if self._job.eval_tasks and (step % rl.eval.every == 0 or step == rl.steps):
                        metrics |= self._evaluate(step)
                        shown["eval"] = f"{metrics['eval/reward']:.3f}"
                    log(metrics, samples)
                    shown["reward"] = f"{metrics['reward/mean']:.3f}"
                    shown["tokens/s"] = f"{metrics['rollout/tokens_per_s']:,.0f}"
                    bar.set_postfix(shown, refresh=False)
                    bar.update()
            self._finish()
        finally:
            self._rollout.shutdown()
        return history

    def _start(self) -> None:
        job, rl, device = self._job, self._rl, self._job.device
        ranks.join(device)
        self._is_first_rank, self._warned_of_truncation = dist.get_rank() == 0, False
        if self._is_first_rank:
            self._folder.start(job.resolved_config())
        if rl.checkpoint.every is not None:
            logger.warning("rl.checkpoint has no effect: this version writes only final/, at the end.")
        if device.type == "cpu":
            keep_freed_memory()
        torch.manual_seed(rl.seed)  # for weights that the checkpoint lacks
        dtype = dtype_of(job.deepspeed)
        model = load_model(job.model, dtype) if isinstance(job.model, str) else language_model(job.model)
        for parameter in model.parameters():  # not model.to(dtype), which would also round the rotary frequencies
            parameter.data = parameter.data.to(dtype)
        model.to(device)
        is_packed, kind = True, job.engine_class
        try:
            check_packed(model)
        except UnsupportedModel as reason:
            check_causal(model)
            is_packed, kind = False, HFRollout if kind is HybridEngineRollout else kind
            slower = "the 'hf' engine and unpacked batches" if kind is HFRollout else "unpacked batches"
            logger.warning("Falling back to %s, which are slower, for this model: %s.", slower, reason)
        policy = Policy(model, rl.sampling.temperature, is_packed)
        self._engine = build_engine(policy, job.deepspeed, device.type == "cuda" if rl.compile is None else rl.compile)
        self._rollout = kind(self._engine, job.tokenizer, rl.rollout, **rl.rollout.options)
        if not isinstance(self._rollout, StreamingEngine):
            limits = ModelLimits.of(model.config, job.tokenizer, model.generation_config)
            self._rollout = BatchAdapter(self._rollout, job.tokenizer, limits, rl.rollout, device)
        budget = rl.micro_batch_tokens or DEFAULT_MICRO_BATCH_TOKENS[device.type]
        self._update = Updater(self._engine, job.batching, budget, device)

    def _step(self, step: int) -> tuple[dict[str, float], list[dict[str, Any]]]:
        job, rl, version = self._job, self._rl, step - 1
        places = range(version * rl.prompts_per_step, step * rl.prompts_per_step)
        tasks = [job.tasks[i] for i in task_order(len(job.tasks), places, rl.seed, rl.data.shuffle)]
        start = self._now()
        experiences = self._collect(tasks, rl.sampling.n_samples_per_prompt, version, derive_seed(rl.seed, step))
        collected = self._now()
        update = self._update(experiences)
        self._rollout.sync_weights(step)
        end = self._now()
        metrics = {"step": step, "reward/mean": _mean_reward(experiences)} | update | _responses(experiences)
        metrics |= {
            "staleness/max": version - min((min(e.versions) for e in experiences if e.versions), default=version),
            "time/step": end - start,
            "time/rollout": collected - start,
            "time/train": end - collected,
            "time/flip": self._flip_seconds,
            "rollout/tokens_per_s": sum(len(e.logprobs) for e in experiences) / (collected - start),
        }
        if metrics["response/truncated"] >= 0.9 and not self._warned_of_truncation:
            self._warned_of_truncation = True
            logger.warning(
                "%.0f%% of step %d's responses were cut off at %d tokens. Raise rl.sampling.max_new_tokens if they "
                "need more room.", 100 * metrics["response/truncated"], step, rl.sampling.max_new_tokens,
            )  # fmt: skip
        return metrics, list(self._samples(step, tasks, experiences))

    def _collect(self, tasks: list[Task], samples: int, version: int, seed: int) -> list[Experience]:
        """Plays and scores this rank's share, and returns the experiences of all ranks."""
        ids = [ExperienceId(version, task, run) for task in range(len(tasks)) for run in range(samples)]
        rank, world = dist.get_rank(), dist.get_world_size()
        runs = [
            (tasks[i.task], ModelHandle(self._rollout, self._rl.sampling, derive_seed(seed, i.task, i.run)), i)
            for i in ids[rank * len(ids) // world : (rank + 1) * len(ids) // world]
        ]
        start = self._now()
        with self._rollout.awake():
            awake = self._now()
            experiences = run_workflows(SingleTurn(), runs)
            played = self._now()
        self._flip_seconds = awake - start + self._now() - played
        if experiences:
            rewards = self._job.scorer([tasks[e.id.task] for e in experiences], experiences)
            for experience, reward in zip(experiences, rewards, strict=True):
                experience.reward = reward
        return ranks.exchange(experiences)

    def _evaluate(self, step: int) -> dict[str, float]:
        """With the same random numbers every time, so that a change is the model's."""
        start = self._now()
        experiences = self._collect(self._job.eval_tasks, 1, step, derive_seed(self._rl.seed, "eval"))
        return {"eval/reward": _mean_reward(experiences), "time/eval": self._now() - start}

    def _samples(self, step: int, tasks: list[Task], experiences: list[Experience]) -> Iterator[dict[str, Any]]:
        for e in experiences:
            if e.id.task < self._rl.logged_groups:
                yield {
                    "step": step,
                    "task": e.id.task,
                    "run": e.id.run,
                    "prompt": tasks[e.id.task].prompt,
                    "completion": self._job.vocabulary.text(e.generated_ids),
                    "answer": tasks[e.id.task].answer,
                    "reward": e.reward,
                    "finish_reason": e.finish_reason,
                    "completion_ids": e.generated_ids,
                }

    def _finish(self) -> None:
        trained, given = self._engine.module.model, self._job.model
        # ZeRO-3 has emptied the parameters of a model that was passed in; it gets whole ones back.
        restore = not isinstance(given, str) and any(map(zero.is_sharded, trained.parameters()))
        model = copy_to_cpu(trained, wanted=self._is_first_rank or restore)
        if model and self._is_first_rank:
            save_model(model, self._job.tokenizer, self._folder.final)
            logger.info("The trained model is in %s", self._folder.final)
        if model and restore:
            for name, parameter in model.to(self._job.device).named_parameters(remove_duplicate=False):
                owner, _, leaf = name.rpartition(".")
                module = language_model(given).get_submodule(owner)
                setattr(module, leaf, parameter.requires_grad_(getattr(module, leaf).requires_grad))
        dist.barrier()

    def _now(self) -> float:
        if self._job.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


def _mean_reward(experiences: list[Experience]) -> float:
    return statistics.fmean([e.reward for e in experiences if e.reward is not None] or [math.nan])


def _responses(experiences: list[Experience]) -> dict[str, float]:
    return {
        "response/length": statistics.fmean(len(e.logprobs) for e in experiences),
        "response/truncated": statistics.fmean(e.finish_reason == "length" for e in experiences),
    }
