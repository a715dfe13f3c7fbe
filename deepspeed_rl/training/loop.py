"""The training loop."""

import logging
from contextlib import ExitStack

import torch
import torch.distributed as dist

from ..errors import InputError
from ..output.folder import ELSEWHERE, Found, RunFolder
from ..output.recorder import Recorder
from . import memory, ranks, resume
from .callbacks import Callbacks, RunState
from .compact import expand
from .eval_metrics import eval_metrics
from .heap import keep_freed_memory, sparing_old_objects
from .job import Job
from .metrics import samples, step_metrics
from .models import Models
from .rollouts import launch_rewards, start_rollouts
from .update import Updater
from .user_state import UserState
from .watch import Stopped, Watch

logger = logging.getLogger(__name__)


def train(job: Job, callbacks: Callbacks, watch: Watch, stack: ExitStack) -> list[dict[str, float]]:
    rl, folder = job.config.rl, job.run_folder()
    job.check_trainable()
    found = ranks.on_first(lambda: folder.open(job.identity, rl.steps, stack))
    if found.is_finished:
        if not isinstance(job.model, str) and not found.checkpoint:
            raise InputError(f"{folder.path} already holds a finished run. Load {folder.final}. Or: {ELSEWHERE}")
        logger.info("This run has finished, and its model is in %s. Raise rl.steps to continue it.", folder.final)
        if isinstance(job.model, str):  # a model that was passed in still gets the weights
            recorder = Recorder(folder, job.resolved_config(), job.precision, found.history)
            recorder.status = "finished"
            ranks.on_first(recorder.write_report)
            return found.history
    return Loop(job, folder, found, callbacks, watch, stack).run()


class Loop:
    """Every rank runs it, and takes the same branches."""

    def __init__(
        self, job: Job, folder: RunFolder, found: Found, callbacks: Callbacks, watch: Watch, stack: ExitStack
    ) -> None:
        self._job, self._rl, self._folder, self._callbacks, self._watch = job, job.config.rl, folder, callbacks, watch
        self._stack = stack
        if self._rl.checkpoint.keep:
            resume.check_shared(folder.path)
        logger.info("%s", job.describe(examples=0))
        budget, kept_logits = self._plan_memory(found, stack)
        launch_rewards(job, stack)
        with memory.explaining("loading"):
            models = self._models = Models(job, kept_logits, is_resumed=found.start_weights is not None)
            resume.check_weights(found, models, folder.path)
            self._rollout, self._collector = start_rollouts(job, models.policy, models.rollout_class, watch, stack)
            self._update = Updater(models, job.algorithm, job.batching, budget)
            self._users = UserState(callbacks.objects, job.sources, self._collector.runner, job.device)
            self._checkpointer = resume.Checkpointer(
                job, folder, models, self._collector, self._update, self._users, watch
            )
            self._state, self._finished_for = RunState(dist.get_rank()), 0  # the rl.steps of a run that has ended
            self._history: list[dict[str, float]] = []
            if found.checkpoint:
                self._resume(found)
        stack.enter_context(watch.catching_signals())
        self._recorder = None
        if self._state.rank == 0:
            config = job.resolved_config()
            folder.begin(self._state.step, config, job.identity, found.start_weights or models.start_weights)
            self._recorder = stack.enter_context(
                Recorder(folder, config, job.precision, self._history, self._state.step)
            )

    def run(self) -> list[dict[str, float]]:
        """A resumed run begins with the end of its checkpoint's step, which a crash or a signal may have cut short."""
        state = self._state
        try:
            is_last = (state.step or self._job.evaluates) and self._conclude()
            first_step = state.step
            while not is_last:
                if state.step == first_step + 1:  # whatever is compiled or imported late is there by now
                    self._stack.enter_context(sparing_old_objects())
                self._user_state = self._users.snapshot()
                self._watch.stop_if_asked()
                self._train()
                is_last = self._conclude()
            steps = max(state.step, self._finished_for, self._rl.steps)
            ranks.on_first(lambda: self._folder.mark_final(state.step, steps))
            status, message = "finished", f"The trained model is in {self._folder.final}"
        except Stopped:
            self._checkpointer.save(self._history or [{"step": 0}], self._user_state, self._is_last())
            self._models.give_back()
            self._watch.has_stopped, saved = True, self._checkpointer.step
            status = "stopped"
            message = f"Stopped. The same command {f'resumes after step {saved}' if saved else 'starts again'}."
        if self._recorder:
            self._recorder.finish(status, message)
        return self._history

    def _train(self) -> None:
        job, state, version = self._job, self._state, self._state.step
        start, work_before = ranks.now(), self._rollout.stats.copy()
        with memory.explaining("decoding"):
            groups, dropped = self._collector.next_step()
        collected, work = ranks.now(), ranks.exchange([self._rollout.stats - work_before])
        experiences = [experience for group in groups for episode in group.episodes for experience in episode]
        state.step += 1
        state.metrics = {"step": state.step, **step_metrics(groups, dropped, job.sources, version)}
        if self._callbacks.define("on_rollout"):
            self._callbacks.call("on_rollout", state, list(map(expand, experiences)))
            ranks.meet()
        with memory.explaining("training", self._update.token_budget):
            state.metrics |= self._update([group.episodes for group in groups], version)
        self._rollout.sync_weights(state.step)
        if self._rl.memory_limit_gb and job.device.type == "cuda":  # the KV cache lies outside torch's allocator
            torch.cuda.empty_cache()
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
        self._callbacks.call("on_step", state)
        if state.rank == 0:
            rows = samples(groups[: self._rl.logged_groups], job.sources, job.vocabulary)
            self._folder.samples.append(state.step, rows)

    def _conclude(self) -> bool:
        """Evaluates, saves and logs the step, as far as that is due. Returns whether it is the last."""
        state, checkpointer = self._state, self._checkpointer
        is_new = not state.step or state.step > checkpointer.step
        try:
            self._update.check_skipped(self._rl.max_skipped_updates)
            self._user_state, is_last = self._users.snapshot(), self._is_last()
            is_due = self._job.evaluates and (is_last or state.step % self._rl.eval.every == 0)
            if is_due and "time/eval" not in state.metrics:
                self._evaluate()
                self._user_state, is_last, is_new = self._users.snapshot(), self._is_last(), True
            rows, start = [*self._history, state.metrics], ranks.now()
            if (is_last or checkpointer.is_due(rows)) and checkpointer.save(rows, self._user_state, is_last):
                state.metrics["time/save"] = ranks.now() - start
            if is_last:
                self._models.save(self._folder.final)
                self._callbacks.call("on_save", state, self._folder.final)
            return is_last
        finally:
            self._history.append(state.metrics)
            if self._recorder:
                self._recorder.log(state.metrics, is_new)

    def _evaluate(self) -> None:
        start, state = ranks.now(), self._state
        with memory.explaining("decoding"):
            groups = self._collector.evaluate()
        state.metrics |= eval_metrics(groups, self._job.sources, self._rl.eval) | {"time/eval": ranks.now() - start}
        self._callbacks.call("on_evaluation", state)

    def _is_last(self) -> bool:
        return any(ranks.exchange([self._state.should_stop or self._state.step >= self._rl.steps]))

    def _plan_memory(self, found: Found, stack: ExitStack) -> tuple[int, int]:
        """Returns the token budget, and how many tokens' logits may be kept.

        A resumed run keeps its budget while that fits: another would change the rounding.
        """
        rl, device = self._rl, self._job.device
        plan = memory.MemoryPlan(self._job, dist.get_world_size())
        self._job.is_checkpointed |= any(ranks.exchange([plan.needs_checkpointing]))
        usual = found.checkpoint.manifest["token_budget"] if found.checkpoint else memory.MOST_TOKENS[device.type]
        budget = rl.micro_batch_tokens or min(usual, *ranks.exchange([plan.affordable_tokens]))
        logger.info("%s", plan.describe(budget))
        plan.check()
        if device.type == "cpu":
            keep_freed_memory()
        if rl.memory_limit_gb:
            self._job.rollout_config.kv_cache_tokens = plan.kv_tokens
            if device.type == "cuda":
                stack.enter_context(memory.allocator_limit(device, plan.at_hand))
        return budget, plan.kept_logits(budget)

    def _resume(self, found: Found) -> None:
        assert found.checkpoint
        state, (step, _, manifest) = self._state, found.checkpoint
        self._checkpointer.restore(found.checkpoint)
        self._rollout.sync_weights(step)
        self._history = [row for row in found.history if row["step"] < step]
        state.step, state.metrics = step, next((r for r in found.history if r["step"] == step), manifest["metrics"])
        self._finished_for = manifest["last_of"] or 0
        state.should_stop = self._rl.steps <= self._finished_for
