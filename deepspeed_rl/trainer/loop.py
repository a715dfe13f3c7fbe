"""The training loop: steps, and between them evaluation, checkpoints and logs."""

import itertools
import logging
import math
from collections import deque
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.distributed as dist

from deepspeed_rl.checkpoint.checkpointer import Checkpointer
from deepspeed_rl.checkpoint.export import write_model
from deepspeed_rl.checkpoint.progress import Progress, find_progress
from deepspeed_rl.checkpoint.store import Checkpoint
from deepspeed_rl.checkpoint.user_state import UserState
from deepspeed_rl.distributed import collectives
from deepspeed_rl.distributed.heartbeat import Heartbeat, Stopped
from deepspeed_rl.errors import InputError
from deepspeed_rl.memory.usage import explain_out_of_memory, freeze_gc
from deepspeed_rl.monitoring.files import recover_folder
from deepspeed_rl.monitoring.folder import CHOOSE_ANOTHER_FOLDER
from deepspeed_rl.monitoring.logs import Metrics
from deepspeed_rl.monitoring.reporter import Reporter
from deepspeed_rl.monitoring.samples import build_sample_rows
from deepspeed_rl.trainer.base_step import BaseStep
from deepspeed_rl.trainer.callbacks import Callbacks, RunState
from deepspeed_rl.trainer.setup.job import Job
from deepspeed_rl.trainer.setup.job_checks import check_best_metric
from deepspeed_rl.trainer.setup.run_identity import RunIdentity
from deepspeed_rl.trainer.setup.training import build_step, choose_max_logprob_gap
from deepspeed_rl.types import Group

logger = logging.getLogger(__name__)


def train(
    job: Job, identity: RunIdentity, callbacks: Callbacks, heartbeat: Heartbeat, stack: ExitStack
) -> list[Metrics]:
    """Starts or resumes the run, and returns each step's metrics. `stack` closes what it starts."""
    folder = job.folder
    for source in job.sources:
        source.check_trainable()
    collectives.run_on_rank0(lambda: folder.lock(stack))
    collectives.run_on_rank0(lambda: recover_folder(folder.final))
    identity.compute(stack)
    progress = collectives.run_on_rank0(
        lambda: find_progress(
            folder, job.checkpoints, identity.entries, job.config.rl.steps, identity.is_same_launch
        )
    )
    if progress.is_finished:
        _report_finished_run(job, progress)
        # A model that was passed in goes on, so that it gets the weights of the last checkpoint.
        if not job.model_source.is_object:
            return progress.history
    return TrainingLoop(job, identity, progress, callbacks, heartbeat, stack).run()


class TrainingLoop:
    """Every rank runs the loop, and all take the same branches."""

    def __init__(
        self,
        job: Job,
        identity: RunIdentity,
        progress: Progress,
        callbacks: Callbacks,
        heartbeat: Heartbeat,
        stack: ExitStack,
    ) -> None:
        """Loads the models, and restores the checkpoint if `progress` has one."""
        rl = job.config.rl
        self._job = job
        self._identity = identity
        self._rl = rl
        self._callbacks = callbacks
        self._heartbeat = heartbeat
        self._stack = stack
        step, worker, self._speed_meter = build_step(job, progress, callbacks, heartbeat, stack)
        identity.add_downloaded_models(progress)
        self._step: BaseStep = step
        self._max_gap = choose_max_logprob_gap(job)

        self._state = RunState(dist.get_rank(), rl.steps)
        self._state.model = self._step.models.user_model
        self._state.optimizer = self._step.models.policy.engine.optimizer
        self._state.lr_scheduler = self._step.models.policy.engine.lr_scheduler
        self._state.model_writer = self._write_model
        stack.callback(self._release_optimizer)
        self._history: list[Metrics] = []
        # If the restored checkpoint ended a run, this is the `rl.steps` that the run had.
        self._finished_run_steps = 0
        self._has_best_metric = False
        self._reported_step = progress.checkpoint.step if progress.checkpoint else -1
        self._user_state = UserState(
            callbacks.objects,
            job.sources,
            worker.runner if worker else None,
            job.model_source.device,
            job.algorithm.functions,
        )
        self._checkpointer = Checkpointer(
            rl, identity.entries, identity.contents, job.checkpoints, self._step, heartbeat
        )
        if progress.checkpoint:
            self._resume(progress.checkpoint, progress.history)

        stack.enter_context(heartbeat.catch_signals())
        self._reporter: Reporter | None = None
        if self._state.rank == 0:
            cache_tokens = worker.limiting_cache_tokens if worker else None
            self._reporter = self._open_logs(progress, cache_tokens)

    def run(self) -> list[Metrics]:
        """Trains until the last step, or until a signal stops the run."""
        try:
            self._call_between_steps("on_start")
            self._run_steps()
            status = "finished"
            message = f"The trained model is in {self._job.folder.final}"
        except Stopped:
            status = "stopped"
            message = self._save_after_signal()
        self._callbacks.call("on_end", self._state)
        if self._reporter:
            self._reporter.finish(status, message)
        return self._history

    def evaluate_now(self) -> Metrics:
        if not self._job.evaluates:
            raise InputError("A callback has asked for an evaluation, but there is no eval data.")
        self._snapshot_user_state()
        return self._evaluate()

    def save_checkpoint_now(self) -> None:
        if not self._rl.checkpoint.keep:
            raise InputError("A callback has asked for a checkpoint, but rl.checkpoint.keep is 0.")
        self._snapshot_user_state()
        self._save_checkpoint(self._is_last_step())

    def skip_batch(self) -> None:
        self._step.batch_source.skip_batch()

    def _call_between_steps(self, event: str) -> None:
        # One callback's request may lead to another event.
        outer_loop = self._state.loop
        self._state.loop = self
        try:
            self._callbacks.call(event, self._state)
        finally:
            self._state.loop = outer_loop

    def _release_optimizer(self) -> None:
        """A callback may keep the state, which must not keep the optimizer's memory."""
        self._state.optimizer = None
        self._state.lr_scheduler = None
        self._state.model_writer = None

    def _run_steps(self) -> None:
        state = self._state
        first_step = state.step
        is_last = False
        # A new run evaluates the untrained model. A resumed run repeats the end of its
        # checkpoint's step, which a crash or a signal may have cut short.
        is_evaluated = "time/eval" in state.metrics or self._is_evaluation_due(is_last=False)
        if first_step > 0 or is_evaluated or state.steps == 0:
            is_last = self._finish_step()

        while not is_last:
            if state.step == first_step + 1:
                # All that is compiled or imported late exists after one step.
                self._stack.enter_context(freeze_gc())
            self._snapshot_user_state()
            self._heartbeat.stop_if_asked()
            self._train_step()
            is_last = self._finish_step()

        planned_steps = max(state.step, self._finished_run_steps, state.steps)
        collectives.run_on_rank0(lambda: self._job.folder.mark_finished(state.step, planned_steps))

    def _train_step(self) -> None:
        state = self._state
        self._speed_meter.begin_step()
        with explain_out_of_memory("training", self._step.limits.micro_batch_tokens):
            groups = self._step.run(state, self._max_gap)
        seconds = state.metrics["time/step"]
        state.metrics |= self._speed_meter.compute_metrics(groups.values(), seconds)

        has_updated_policy = state.step > self._rl.algorithm.critic.warmup_steps
        if has_updated_policy and math.isfinite(state.metrics.get("logprob_gap", math.nan)):
            # One update has passed the check, and each further check would wait for the device.
            self._max_gap = None
        if self._rl.memory_limit_gb and self._job.model_source.device.type == "cuda":
            # The KV cache lies outside torch's allocator, so it cannot reuse torch's free blocks.
            torch.cuda.empty_cache()
        self._log_samples(groups)
        self._call_between_steps("on_step")

    def _finish_step(self) -> bool:
        """Evaluates and saves if that is due, and logs the step. Returns True after the last."""
        state = self._state
        # The step of a restored checkpoint has been reported before.
        is_new = state.step > self._reported_step
        try:
            for learner in self._step.models.learners:
                learner.check_skipped_updates(self._rl.max_skipped_updates)
            self._snapshot_user_state()
            is_last = self._is_last_step()
            lacks_best = self._lacks_best_metric()
            # The metric may come from an evaluation that is new to a resumed run.
            if self._is_evaluation_due(is_last or (lacks_best and self._checkpointer.step > 0)):
                self._evaluate()
                # A callback may have changed its state, or asked to stop.
                self._snapshot_user_state()
                is_last = self._is_last_step()
                is_new = True
            if lacks_best:
                history = [*self._history, state.metrics]
                metric = self._job.checkpoints.metric
                collectives.run_on_rank0(lambda: check_best_metric(metric, history))
            self._save_checkpoint_if_due(is_last)
            if is_last:
                self._save_final_model()
            return is_last
        finally:
            self._history.append(state.metrics)
            if self._reporter:
                self._reporter.log(state.metrics, is_new)

    def _lacks_best_metric(self) -> bool:
        """True if a step has been trained, and `rl.checkpoint.best` names nothing logged so far."""
        metric = self._rl.checkpoint.best
        if not metric or self._has_best_metric or self._state.step <= max(0, self._reported_step):
            return False
        rows = [self._state.metrics, *self._history]
        # A source of a mixture has no metrics until one of its tasks is drawn.
        for source in self._job.sources:
            prefix = f"source/{source.name}/"
            if metric.startswith(prefix) and not any(f"{prefix}groups" in row for row in rows):
                return False
        self._has_best_metric = collectives.run_on_rank0(lambda: any(metric in row for row in rows))
        return not self._has_best_metric

    def _is_last_step(self) -> bool:
        """All ranks get the same answer, even if a callback has asked to stop on only one."""
        wants_to_stop = self._state.should_stop or self._state.step >= self._state.steps
        return any(collectives.all_gather_objects([wants_to_stop]))

    def _is_evaluation_due(self, is_last: bool) -> bool:
        if not self._job.evaluates or not self._state.auto_evaluate:
            return False
        # A callback may have evaluated the step already, or the run that saved its checkpoint.
        if "time/eval" in self._state.metrics:
            return False
        return is_last or self._state.step % self._rl.eval.every == 0

    def _evaluate(self) -> Metrics:
        job = self._job
        state = self._state
        step = self._step
        policy = step.models.policy.engine
        models = step.models
        use_other = models.use_teacher if job.algorithm.evaluates_teacher else models.use_reference
        groups, metrics = step.batch_source.evaluate(policy, step.limits, use_other)
        state.metrics |= metrics
        if state.rank == 0:
            logged_groups = enumerate(groups[: self._rl.logged_groups])
            rows = build_sample_rows(logged_groups, job.sources, job.vocabulary)
            job.folder.eval_samples.rewind(state.step)
            job.folder.eval_samples.append(state.step, rows)
        self._call_between_steps("on_evaluation")
        return metrics

    def _snapshot_user_state(self) -> None:
        """A signal may abandon a step halfway. The checkpoint then gets the state from here."""
        self._user_snapshot = self._user_state.snapshot()

    def _save_checkpoint_if_due(self, is_last: bool) -> None:
        history = [*self._history, self._state.metrics]
        if self._state.auto_save and (is_last or self._checkpointer.is_due(history)):
            self._save_checkpoint(is_last)

    def _save_checkpoint(self, is_last: bool) -> None:
        state = self._state
        start_time = collectives.get_synchronized_time()
        history = self._history
        # After a signal, the last whole step may be in the history already.
        if not history or history[-1] is not state.metrics:
            history = [*history, state.metrics]
        # A run that a callback has shortened is not finished.
        is_finished = is_last and state.steps >= self._rl.steps
        if self._checkpointer.save(history, self._user_snapshot, is_finished):
            self._write_pass_rates(may_wait=True)
            state.metrics["time/save"] = collectives.get_synchronized_time() - start_time
            self._callbacks.call("on_checkpoint", state, self._job.checkpoints.get_path(state.step))

    def _write_pass_rates(self, may_wait: bool = False) -> None:
        if sampled_tasks := self._step.batch_source.sampled_tasks:
            collectives.run_on_rank0(lambda: sampled_tasks.write_pass_rates(may_wait))

    def _save_final_model(self) -> None:
        self._write_pass_rates()
        self._step.models.unshard_user_model()
        self._write_model(self._job.folder.final)
        self._callbacks.call("on_save", self._state, self._job.folder.final)

    def _write_model(self, folder: Path) -> None:
        job = self._job
        # Gathering a part takes all ranks, so each must go through all parts, even after an error.
        parts = self._step.models.copy_policy_to_cpu()

        def write_parts() -> None:
            try:
                write_model(self._rl, job.model_source, parts, folder)
            finally:
                deque(parts, maxlen=0)

        if self._state.rank != 0:
            deque(parts, maxlen=0)
        collectives.run_on_rank0(write_parts)

    def _save_after_signal(self) -> str:
        """Saves the last whole step, and returns the message for the user."""
        self._save_checkpoint(self._is_last_step())
        self._write_pass_rates()
        self._step.models.unshard_user_model()
        self._heartbeat.has_stopped = True
        if not self._checkpointer.step:
            return "Stopped. The same command starts again."
        return f"Stopped. The same command resumes after step {self._checkpointer.step}."

    def _resume(self, checkpoint: Checkpoint, history: list[Metrics]) -> None:
        with explain_out_of_memory("loading"):
            self._checkpointer.restore(checkpoint, self._user_state)
        state = self._state
        state.step = checkpoint.step
        self._history = [row for row in history if row["step"] < state.step]
        # The step's row in metrics.jsonl is fuller, but a crash may have prevented it.
        logged_rows = (row for row in history if row["step"] == state.step)
        state.metrics = next(logged_rows, checkpoint.manifest["metrics"])
        self._finished_run_steps = checkpoint.manifest["last_of"] or 0
        state.should_stop = self._rl.steps <= self._finished_run_steps

    def _open_logs(self, progress: Progress, limiting_cache_tokens: int | None) -> Reporter:
        """Prepares the run's folder for the steps after the current one. Rank 0 calls it."""
        job = self._job
        config = job.resolve_config()
        start_weights = progress.start_weights or self._step.models.initial_fingerprint
        job.checkpoints.discard_unfinished()
        job.folder.start_run(
            self._state.step, job.build_run_copy(), self._identity.entries, start_weights
        )
        reporter = Reporter(
            job.folder, config, job.deepspeed.precision, self._history, limiting_cache_tokens
        )
        reporter.start(self._state.step, self._stack)
        return reporter

    def _log_samples(self, groups: dict[int, Group]) -> None:
        """Sends the step's first groups to rank 0, which appends them to samples.jsonl."""
        job = self._job
        outgoing: list[list[tuple[int, list[dict]]]] = [[] for _ in range(dist.get_world_size())]
        for index, group in groups.items():
            if index < self._rl.logged_groups:
                rows = build_sample_rows([(index, group)], job.sources, job.vocabulary)
                outgoing[0].append((index, list(rows)))
        received = collectives.all_to_all_objects(outgoing)
        if self._state.rank == 0:
            all_rows = []
            for _, group_rows in sorted(itertools.chain(*received)):
                all_rows += group_rows
            job.folder.samples.append(self._state.step, all_rows)


def _report_finished_run(job: Job, progress: Progress) -> None:
    folder = job.folder
    if job.model_source.is_object and not progress.checkpoint:
        raise InputError(
            f"{folder.path} already holds a finished run. Load {folder.final}. "
            f"Or: {CHOOSE_ANOTHER_FOLDER}"
        )
    logger.info(
        "This run has finished, and its model is in %s. Raise %s to continue it.",
        folder.final,
        "rl.epochs" if job.config.rl.epochs else "rl.steps",
    )
    if not job.model_source.is_object:
        config = job.resolve_config()
        reporter = Reporter(folder, config, job.deepspeed.precision, progress.history)
        reporter.status = "finished"
        collectives.run_on_rank0(reporter.write_report)
