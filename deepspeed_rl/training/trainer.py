"""The training loop."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from tqdm.auto import tqdm

from ..config import Config, read_config
from ..model import zero
from ..model.compatibility import UnsupportedModel, check_causal, check_packed
from ..model.limits import ModelLimits
from ..model.loading import copy_to_cpu, load_model, load_tokenizer, save_model
from ..model.policy import Policy
from ..model.twin import language_model
from ..rollout import HybridEngineRollout, RolloutConfig, build_rollout
from ..rollout.adapter import BatchAdapter
from ..rollout.hf import HFRollout
from ..rollout.server import EngineServer
from ..rollout.streaming import StreamingEngine
from ..workflows.ray_runners import RayRunners
from ..workflows.runner import WorkflowRunner
from . import ranks
from .collector import Collector
from .deepspeed_config import dtype_of
from .engine import build_engine, keep_freed_memory
from .job import Job
from .metrics import eval_metrics, samples, step_metrics
from .run_folder import RunFolder
from .sources import Data, Given
from .update import Updater

logger = logging.getLogger(__name__)

DEFAULT_MICRO_BATCH_TOKENS = {"cuda": 10240, "cpu": 2048}
AUXILIARY_CACHE = 32768  # tokens; the policy's cache sizes itself from what is free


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
        workflow: Any = None,
        env: Any = None,
        tools: Sequence[Callable[..., Any]] | None = None,
    ) -> None:
        config = config if isinstance(config, Config) else read_config(config)
        self._job = Job(config, model, tokenizer, Given(data, eval_data, reward, workflow, env, tools))
        self._rl, self._folder = config.rl, RunFolder(config.rl.output_dir)

    def describe(self) -> str:
        """The rows, the columns and the first prompts, as the model and the reward will see them."""
        return self._job.describe()

    def train(self) -> list[dict[str, float]]:
        """Runs all steps, writes `final/`, and returns what went to metrics.jsonl. All ranks call it."""
        rl, history, evaluates = self._rl, [], any(source.eval_tasks for source in self._job.sources)

        def log(metrics: dict[str, float], rows: Sequence[dict[str, Any]] = ()) -> None:
            history.append(metrics)
            if self._is_first_rank:
                self._folder.log(metrics, rows)

        with ExitStack() as stack:
            self._start(stack)
            if evaluates:
                log({"step": 0} | self._evaluate())
            with tqdm(total=rl.steps, unit="step", disable=not self._is_first_rank, smoothing=0.1) as bar:
                shown: dict[str, str] = {}
                for step in range(1, rl.steps + 1):
                    metrics, rows = self._step(step)
                    if evaluates and (step % rl.eval.every == 0 or step == rl.steps):
                        metrics |= self._evaluate()
                        shown["eval"] = f"{metrics['eval/reward']:.3f}"
                    log(metrics, rows)
                    shown["reward"] = f"{metrics['reward/mean']:.3f}"
                    shown["tokens/s"] = f"{metrics['rollout/tokens_per_s']:,.0f}"
                    bar.set_postfix(shown, refresh=False)
                    bar.update()
            self._finish()
        return history

    def _start(self, stack: ExitStack) -> None:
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
        self._start_rollouts(kind, model, stack)
        budget = rl.micro_batch_tokens or DEFAULT_MICRO_BATCH_TOKENS[device.type]
        self._update = Updater(self._engine, rl, job.batching, budget, device)

    def _start_rollouts(self, kind: Any, model: Any, stack: ExitStack) -> None:
        job, rl = self._job, self._rl
        self._rollout = kind(self._engine, job.tokenizer, rl.rollout, **rl.rollout.options)
        stack.callback(self._rollout.shutdown)
        if not isinstance(self._rollout, StreamingEngine):
            limits = ModelLimits.of(model.config, job.tokenizer, model.generation_config)
            self._rollout = BatchAdapter(self._rollout, job.tokenizer, limits, rl.rollout, job.device)
        server, auxiliary = EngineServer(self._rollout), dict[str, Any](rl.auxiliary_models)
        for name, settings in rl.auxiliary_models.items():
            if not settings.base_url:
                path = job.model_path(settings.model)
                guest = load_model(path, dtype_of(job.deepspeed)).to(job.device)
                config = RolloutConfig(use_graph_capture=rl.rollout.use_graph_capture, kv_cache_tokens=AUXILIARY_CACHE)
                auxiliary[name] = EngineServer(build_rollout(config, guest, load_tokenizer(path)), server)
        options: dict[str, Any] = {"sampling": rl.sampling, "timeout": rl.timeout, "auxiliary_models": auxiliary}
        shared = [each for source in job.sources for each in (source.workflow, source.remote_reward)]
        runner = RayRunners(rl.ray, server, shared, **options) if rl.ray else WorkflowRunner(server, **options)
        self._collector = Collector(rl, job.sources, server, runner)
        stack.callback(self._collector.close)

    def _step(self, step: int) -> tuple[dict[str, float], list[dict[str, Any]]]:
        job, rl, version = self._job, self._rl, step - 1
        start, work_before = ranks.now(), self._rollout.stats.copy()
        groups, failed = self._collector.next_step()
        collected, work = ranks.now(), ranks.exchange([self._rollout.stats - work_before])
        update = self._update([group.episodes for group in groups], version)
        self._rollout.sync_weights(step)
        end = ranks.now()
        metrics = {"step": step} | step_metrics(groups, job.sources, version) | update
        tokens = metrics["response/length"] * sum(len(group.episodes) for group in groups)
        metrics |= {
            "tasks/failed": len(failed),
            "time/step": end - start,
            "time/rollout": collected - start,
            "time/train": end - collected,
            "time/flip": self._collector.flip_seconds,
            "rollout/tokens_per_s": tokens / (collected - start),
            "rollout/decode_steps": max(each["decode_steps"] for each in work),
            "rollout/prefill_tokens": sum(each["prefill_tokens"] for each in work),
        }
        if metrics["response/truncated"] >= 0.9 and not self._warned_of_truncation:
            self._warned_of_truncation = True
            logger.warning(
                "%.0f%% of step %d's responses were cut off at %d tokens. Raise rl.sampling.max_new_tokens if they "
                "need more room.", 100 * metrics["response/truncated"], step, rl.sampling.max_new_tokens,
            )  # fmt: skip
        return metrics, list(samples(step, groups[: rl.logged_groups], job.sources, job.vocabulary))

    def _evaluate(self) -> dict[str, float]:
        start = ranks.now()
        return eval_metrics(self._collector.evaluate(), self._job.sources) | {"time/eval": ranks.now() - start}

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
