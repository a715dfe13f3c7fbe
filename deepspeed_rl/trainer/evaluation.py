"""Evaluation without training, which needs a checkpoint's weights but no optimizer."""

import dataclasses
import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING

import torch.distributed as dist
from transformers import PreTrainedModel

from deepspeed_rl.checkpoint.store import Checkpoint
from deepspeed_rl.distributed import collectives
from deepspeed_rl.distributed.heartbeat import Heartbeat
from deepspeed_rl.errors import InputError
from deepspeed_rl.memory.usage import explain_out_of_memory
from deepspeed_rl.model.inference_model import find_language_model
from deepspeed_rl.model.io.loading import LoadedModel, has_adapter, is_as_left_by_run, load_model
from deepspeed_rl.model.limits import add_eos_ids
from deepspeed_rl.model.policy import Policy
from deepspeed_rl.monitoring.logs import Metrics
from deepspeed_rl.monitoring.samples import build_sample_rows
from deepspeed_rl.self_test.training import verify_training_kernels
from deepspeed_rl.trainer.callbacks import Callbacks, RunState
from deepspeed_rl.trainer.dispatch import BatchLimits
from deepspeed_rl.trainer.learner import ModelEngine, UseReference
from deepspeed_rl.trainer.setup.deepspeed_engine import build_engine
from deepspeed_rl.trainer.setup.generation import (
    build_batch_source,
    launch_rewards,
    start_rollout_worker,
)
from deepspeed_rl.trainer.setup.job import Job
from deepspeed_rl.trainer.setup.models import (
    apply_adapter,
    needs_sharded_loading,
    shard_while_loading,
    verify_and_warn,
)
from deepspeed_rl.trainer.setup.requirements import check_machine
from deepspeed_rl.trainer.setup.teardown import Teardown
from deepspeed_rl.types import Group

if TYPE_CHECKING:
    from deepspeed_rl.data.supervised.batches import ScoreReplies, TokenBatches

logger = logging.getLogger(__name__)


def evaluate_checkpoint(
    job: Job, name: int | str | None, callbacks: Callbacks, heartbeat: Heartbeat, stack: ExitStack
) -> Metrics:
    """Does the work of `Trainer.evaluate`, which explains `name`. `stack` closes what it starts."""
    if not job.evaluates:
        raise InputError(
            "There is nothing to evaluate on. Set rl.data.eval, or rl.env.eval_episodes."
        )
    check_machine(job)
    state = RunState(dist.get_rank())
    checkpoint = collectives.run_on_rank0(lambda: _choose_checkpoint(job, name))
    weights_name = job.model_source.name
    if checkpoint:
        weights_name = str(checkpoint.path)
        state.step = checkpoint.step
    logger.info("Evaluating %s", weights_name or "the model")

    plan = job.plan_memory(trains=False, all_gather=collectives.all_gather_objects)
    plan.check()
    teardown = stack.enter_context(Teardown())
    launch_rewards(job, stack)
    with explain_out_of_memory("loading"):
        loaded = _load_weights(job, checkpoint, teardown)
        policy = _build_policy(job, loaded, teardown)
        use_reference = None
        algorithm = job.algorithm
        reads_reference = algorithm.is_paired and not job.model_source.skips_reference
        if job.model_source.evaluates_teacher:
            use_reference = _load_teacher(job, teardown)
        elif reads_reference or (algorithm.evaluates_loss and algorithm.settings.kl_coef):
            use_reference = _find_reference(job, checkpoint, policy, teardown)
        worker = start_rollout_worker(job, policy, plan.cache, heartbeat, stack)
    batch_source = build_batch_source(job, worker, heartbeat)

    limits = BatchLimits(job.model_source.device, 1, plan.batches.token_budget)
    groups, state.metrics = batch_source.evaluate(policy, limits, use_reference)
    state.model = loaded.outer_model
    callbacks.call("on_evaluation", state)
    if state.rank == 0:
        _write_result(job, state, weights_name, groups)
    return state.metrics


def load_reference(job: Job, stack: ExitStack) -> "ScoreReplies":
    """Does the work of `Trainer.open_reference`."""
    from deepspeed_rl.trainer.supervised.batch_pair_loss import BatchDPOLoss
    from deepspeed_rl.trainer.supervised.losses import Means

    plan = job.plan_memory(trains=False, all_gather=collectives.all_gather_objects)
    plan.check()
    teardown = stack.enter_context(Teardown())
    with explain_out_of_memory("loading"):
        if job.model_source.reference is not None:
            loaded = _load_other_model(job, job.model_source.reference, teardown)
            model = _build_policy(job, loaded, teardown)
        else:
            model = _build_policy(job, _load_weights(job, None, teardown), teardown)
            if isinstance(job.model_source.reference_weights, str):
                stack.enter_context(_without_adapter(model))
    limits = BatchLimits(job.model_source.device, 1, plan.batches.token_budget)

    def score(data: "TokenBatches") -> list[list[float]]:
        means = Means(limits.device)
        loss = BatchDPOLoss(job.algorithm.settings, data, data.read(0), model.spec, limits, means)
        loss.score_reference(lambda: nullcontext(model))
        return loss.gather_reference_logprobs()

    return score


def _choose_checkpoint(job: Job, name: int | str | None) -> Checkpoint | None:
    """Returns None for the model as it was given."""
    if name is None:
        name = _choose_default_checkpoint(job)
    if str(name) == "0":
        return None
    return job.checkpoints.choose(name, job.folder.read_history())


def _choose_default_checkpoint(job: Job) -> int | str:
    if job.model_source.is_object:
        return 0
    folder = job.folder
    record = folder.read_record()
    is_same_model = record and record["settings"]["rl.model"] == job.identity["rl.model"]
    if is_same_model and job.checkpoints.list_steps():
        return "last"
    if is_same_model and folder.final.exists():
        is_adapter = (folder.final / "adapter_config.json").exists()
        key = "rl.lora.adapter" if is_adapter else "rl.model"
        raise InputError(
            f"{folder.path} has no checkpoint. Add --set {key}={folder.final} --eval-only 0."
        )
    logger.info("%s has no checkpoint of this model, so it is evaluated as it is.", folder.path)
    return 0


def _load_weights(job: Job, checkpoint: Checkpoint | None, teardown: Teardown) -> LoadedModel:
    rl = job.config.rl
    source = job.model_source.source
    if checkpoint:
        source = job.load_trained_model(checkpoint).model
    elif not isinstance(source, str):
        loaded_adapter = rl.lora if rl.lora and rl.lora.adapter else None
        teardown.borrow(source, job.deepspeed.dtype, loaded_adapter, is_sharded=False)
    with shard_while_loading(rl, job.model_source, job.deepspeed.dtype):
        loaded = load_model(
            source,
            job.deepspeed.dtype,
            rl.strict_load,
            with_tower=bool(job.model_source.images),
            quantization_device=job.model_source.quantization_device,
        )
    teardown.add_loaded(loaded, is_passed=job.model_source.is_object and not checkpoint)
    add_eos_ids(loaded.model.generation_config, job.model_source.stop_ids)
    # A checkpoint brings its own adapter.
    if not checkpoint and rl.lora and rl.lora.adapter and not has_adapter(loaded.model):
        apply_adapter(job.config, job.model_source, loaded)
    return loaded


def _load_teacher(job: Job, teardown: Teardown) -> UseReference:
    loaded = _load_other_model(job, job.model_source.teacher, teardown)
    teacher = _build_policy(job, loaded, teardown)
    return lambda: nullcontext(teacher)


def _load_other_model(
    job: Job, source: str | PreTrainedModel | None, teardown: Teardown
) -> LoadedModel:
    assert source is not None
    rl = job.config.rl
    dtype = job.deepspeed.dtype
    is_passed = not isinstance(source, str)
    if not isinstance(source, str):
        teardown.borrow(source, dtype, None, is_sharded=False)
    with shard_while_loading(rl, job.model_source, dtype):
        loaded = load_model(source, dtype, rl.strict_load, with_tower=bool(job.model_source.images))
    teardown.add_loaded(loaded, is_passed)
    return loaded


def _build_policy(job: Job, loaded: LoadedModel, teardown: Teardown) -> ModelEngine:
    """Puts the model on the device. Only one that no rank can hold whole needs DeepSpeed."""
    rl = job.config.rl
    device = job.model_source.device
    model = loaded.model
    is_sharded = needs_sharded_loading(rl, job.model_source)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device)
    if is_sharded:
        model.requires_grad_(False)
    else:
        model.to(device)
    spec = verify_and_warn(model, job.model_source, "this model", rl.rollout.engine)
    verify_training_kernels(model, spec, device, fp32_head=False, with_gradients=False)
    policy = Policy(model, spec)
    if not is_sharded:
        return policy
    teardown.add_module(policy)
    engine = build_engine(policy, job.deepspeed.config, compiled=False)
    teardown.add_engine(engine)
    return engine


def _find_reference(
    job: Job, checkpoint: Checkpoint | None, policy: ModelEngine, teardown: Teardown
) -> UseReference | None:
    """Returns what gives the reference, unless that has been trained in place."""
    if job.model_source.reference is not None:
        loaded = _load_other_model(job, job.model_source.reference, teardown)
        given = _build_policy(job, loaded, teardown)
        return lambda: nullcontext(given)
    weights = job.model_source.reference_weights
    if isinstance(weights, str):
        return lambda: _without_adapter(policy)
    if weights is not None:
        from deepspeed_rl.trainer.setup.reference_weights import use_weights

        return lambda: use_weights(policy, weights)
    lora = job.config.rl.lora
    if lora and not lora.adapter:
        from deepspeed_rl.model.io.lora_options import may_train_biases

        if not may_train_biases(job.config):
            return lambda: _without_adapter(policy)
    if job.model_source.is_object:
        model = find_language_model(job.model_source.source)
        record = collectives.run_on_rank0(job.folder.read_record) or {}
        if collectives.run_on_rank0(lambda: is_as_left_by_run(model, record.get("id"))):
            logger.warning(
                "The run has trained this model in place, so there is no reference for eval/loss "
                "and eval/rewards. To get them, load the model again, and name a checkpoint."
            )
            return None
    reference = policy
    if checkpoint:
        reference = _build_policy(job, _load_weights(job, None, teardown), teardown)
    return lambda: nullcontext(reference)


@contextmanager
def _without_adapter(policy: ModelEngine) -> Iterator[ModelEngine]:
    from deepspeed_rl.model.io.lora_reference import use_reference_adapter

    with use_reference_adapter(policy.model):
        yield policy


def _write_result(job: Job, state: RunState, weights_name: str, groups: list[Group]) -> None:
    rl = job.config.rl
    result = {
        "step": state.step,
        "weights": weights_name,
        "sampling": dataclasses.asdict(rl.eval_sampling),
        "pass_reward": rl.eval.pass_reward,
        "pass_on": rl.eval.pass_on,
    }
    for key, value in state.metrics.items():
        # JSON has no NaN.
        result[key] = value if math.isfinite(value) else None
    rows = build_sample_rows(enumerate(groups), job.sources, job.vocabulary)
    path = job.folder.log_evaluation(result, rows)
    logger.info("The result and its samples are in %s", path)
