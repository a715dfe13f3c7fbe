"""Builds a job's training step: plans the memory, loads the models and starts the rollouts."""

import logging
from contextlib import ExitStack
from dataclasses import replace

import torch

from deepspeed_rl.checkpoint.checkpointer import check_initial_weights, check_shared_folder
from deepspeed_rl.checkpoint.progress import Progress
from deepspeed_rl.distributed import collectives
from deepspeed_rl.distributed.heartbeat import Heartbeat
from deepspeed_rl.memory.plan import MemoryPlan
from deepspeed_rl.memory.usage import allocator_limit, explain_out_of_memory, keep_freed_memory
from deepspeed_rl.rollout.base import MAX_GAP_IN_16_BITS, MAX_GAP_IN_FP32
from deepspeed_rl.rollout.factory import is_scripted
from deepspeed_rl.rollout.local import LocalEngine
from deepspeed_rl.speed.rates import TOO_SMALL_TO_MEASURE, find_rates
from deepspeed_rl.speed.run_costs import count_run_costs
from deepspeed_rl.trainer.base_step import BaseStep
from deepspeed_rl.trainer.callbacks import Callbacks
from deepspeed_rl.trainer.dispatch import BatchLimits
from deepspeed_rl.trainer.rollout_worker import RolloutWorker
from deepspeed_rl.trainer.setup.generation import (
    build_batch_source,
    launch_rewards,
    start_rollout_worker,
)
from deepspeed_rl.trainer.setup.job import Job
from deepspeed_rl.trainer.setup.models import Models
from deepspeed_rl.trainer.setup.requirements import build_deepspeed_ops, check_machine
from deepspeed_rl.trainer.setup.summary import describe_job
from deepspeed_rl.trainer.setup.teardown import Teardown
from deepspeed_rl.trainer.speed_meter import SpeedMeter
from deepspeed_rl.trainer.step import Step

logger = logging.getLogger(__name__)


def build_step(
    job: Job, progress: Progress, callbacks: Callbacks, heartbeat: Heartbeat, stack: ExitStack
) -> tuple[BaseStep, RolloutWorker | None, SpeedMeter]:
    """Returns the step, any worker that samples for it, and the meter of its speed.

    `stack` closes what is started.
    """
    check_machine(job)
    build_deepspeed_ops(job)
    if job.config.rl.checkpoint.keep:
        check_shared_folder(job.folder.path)
    logger.info("%s", describe_job(job, num_examples=0))

    teardown = stack.enter_context(Teardown())
    plan = _plan_memory(job, progress, stack)
    meter = _build_speed_meter(job, plan)
    launch_rewards(job, stack)
    with explain_out_of_memory("loading"):
        models = Models(
            job.config,
            job.model_source,
            job.deepspeed,
            plan.batches,
            teardown,
            progress,
            run_id=collectives.run_on_rank0(lambda: job.folder.run_id),
            trains_on_rollouts=not job.algorithm.is_supervised,
            trains_with_dropout=job.algorithm.trains_with_dropout,
        )
        check_initial_weights(progress, models, job.folder.path)
        if progress.checkpoint:
            models.keep_training()
        worker = start_rollout_worker(job, models.policy.engine, plan.cache, heartbeat, stack)
    meter.watch(models, stack)
    limits = BatchLimits(
        device=job.model_source.device,
        mini_batch_episodes=job.deepspeed.update_size,
        micro_batch_tokens=plan.batches.token_budget,
        micro_batch_rows=job.deepspeed.micro_batch_size,
    )
    batch_source = build_batch_source(job, worker, heartbeat, plan)
    parts = (batch_source, models, job.algorithm, limits, callbacks)
    if not job.algorithm.settings.uses_advantages:
        assert job.supervised
        return job.supervised.step_class(*parts), worker, meter
    step = Step(*parts, teacher_context=job.teacher_context)
    if worker and job.config.rl.sampling_mask_width and not is_scripted(job.engine_class):
        from deepspeed_rl.trainer.sampling_masks import MaskReader

        step = replace(step, mask_reader=MaskReader(job.config.rl.sampling, worker.server.engine))
    return step, worker, meter


def _plan_memory(job: Job, progress: Progress, stack: ExitStack) -> MemoryPlan:
    # A resumed run keeps its token budget while that fits, since another would round differently.
    earlier_budget = None
    if progress.checkpoint:
        earlier_budget = progress.checkpoint.manifest["token_budget"]
    plan = job.plan_memory(all_gather=collectives.all_gather_objects, usual_budget=earlier_budget)
    logger.info("%s", plan)
    plan.check()
    if job.model_source.device.type == "cpu":
        keep_freed_memory()
    elif job.config.rl.memory_limit_gb:
        stack.enter_context(allocator_limit(job.model_source.device, plan.holdings.available))
    return plan


def _build_speed_meter(job: Job, plan: MemoryPlan) -> SpeedMeter:
    """Call it before the models load, while the device is idle and has room to be measured."""
    holdings = plan.holdings
    num_weights = holdings.policy.spec.num_parameters
    rates = find_rates(job.model_source.device, job.deepspeed.dtype, num_weights)
    if rates:
        logger.info("floor:    at %s", rates)
    else:
        logger.info("floor:    left out of the metrics, since %s", TOO_SMALL_TO_MEASURE)
    decode_copies = holdings.tensor_parallel * (1 + job.config.rl.max_staleness)
    if job.supervised or is_scripted(job.engine_class):
        decode_copies = 0
    return SpeedMeter(count_run_costs(holdings), rates, decode_copies)


def choose_max_logprob_gap(job: Job) -> float | None:
    """Returns how far the sampler's log-probabilities may lie from the trainer's, on average.

    The result is None for an engine whose replies come from no model.
    """
    rl = job.config.rl
    if rl.max_logprob_gap:
        return rl.max_logprob_gap
    if is_scripted(job.engine_class):
        return None
    # An engine with its own copy of the weights may sample in 16 bits, even if training is in fp32.
    samples_in_fp32 = job.deepspeed.dtype == torch.float32 and issubclass(
        job.engine_class, LocalEngine
    )
    max_gap = MAX_GAP_IN_FP32 if samples_in_fp32 else MAX_GAP_IN_16_BITS
    # Dividing the logits by a low temperature magnifies their rounding errors too.
    if 0 < rl.sampling.temperature < 1:
        max_gap /= rl.sampling.temperature
    return max_gap
