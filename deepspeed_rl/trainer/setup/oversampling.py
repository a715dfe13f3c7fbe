"""Decides whether dynamic sampling starts more groups than a step needs."""

import logging

from deepspeed_rl.distributed import collectives
from deepspeed_rl.memory.plan import MemoryPlan
from deepspeed_rl.trainer.oversampling import Oversampler
from deepspeed_rl.trainer.setup.job import Job
from deepspeed_rl.trainer.setup.step_estimate import should_oversample
from deepspeed_rl.workflows.runner import TaskRunner

logger = logging.getLogger(__name__)


def build_oversampler(job: Job, plan: MemoryPlan, runner: TaskRunner) -> Oversampler | None:
    """Returns None if a step starts only the groups that it lacks. This is a collective."""
    rl = job.config.rl
    is_automatic = rl.algorithm.oversampling is None
    if not collectives.run_on_rank0(lambda: should_oversample(job, plan)):
        if is_automatic:
            logger.info("sampling: in waves, since extra groups would cost more than they save")
        return None
    has_state = any(collectives.all_gather_objects([_rollouts_have_state(job, runner)]))
    if has_state and is_automatic:
        logger.info(
            "sampling: in waves, since extra groups could change the state of a workflow, an "
            "environment, a tool or a reward. rl.algorithm.oversampling starts them all the same"
        )
        return None
    logger.info("sampling: with extra groups, by the recent share with signal")
    return Oversampler(rl.prompts_per_step, can_interrupt=not has_state)


def _rollouts_have_state(job: Job, runner: TaskRunner) -> bool:
    # A reward that runs after decoding never sees an extra group.
    if any(scorer.stateful is not None and scorer.overlaps_decoding for scorer in job.scorers):
        return True
    return any(
        runner.list_state_accessors(source.workflow, source.workflow_args) for source in job.sources
    )
