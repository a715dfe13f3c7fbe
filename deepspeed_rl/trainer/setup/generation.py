"""Starts what generates (the rollout engine, auxiliary models and workflows) and what scores."""

from contextlib import ExitStack
from typing import Any

from deepspeed_rl.config.rollout import RolloutConfig
from deepspeed_rl.config.settings import AuxiliarySettings
from deepspeed_rl.distributed import collectives
from deepspeed_rl.distributed.heartbeat import Heartbeat
from deepspeed_rl.errors import warn_once
from deepspeed_rl.kernels import fallbacks
from deepspeed_rl.memory.cache_plan import CachePlan
from deepspeed_rl.memory.plan import MemoryPlan
from deepspeed_rl.model.inference_model import find_language_model
from deepspeed_rl.model.inspect.verification import get_model_spec
from deepspeed_rl.model.io.loading import load_model, load_tokenizer
from deepspeed_rl.plugins import import_integration
from deepspeed_rl.rollout.factory import (
    build_rollout,
    build_streaming_engine,
    check_takes_images,
    is_vllm,
)
from deepspeed_rl.rollout.server import EngineServer
from deepspeed_rl.trainer.batch_source import BatchSource
from deepspeed_rl.trainer.collector import RolloutCollector
from deepspeed_rl.trainer.learner import ModelEngine
from deepspeed_rl.trainer.rollout_worker import RolloutWorker
from deepspeed_rl.trainer.setup.job import Job
from deepspeed_rl.workflows.runner import TaskRunner, WorkflowRunner

# A workflow's auxiliary model runs in this process, or behind the URL that its settings give.
AuxiliaryModels = dict[str, EngineServer | AuxiliarySettings]


def build_batch_source(
    job: Job, worker: RolloutWorker | None, heartbeat: Heartbeat, plan: MemoryPlan | None = None
) -> BatchSource:
    """Chooses where the batches come from. The loop and the step treat all sources alike.

    A job that only evaluates passes no `plan`.
    """
    if job.supervised:
        return job.supervised.build_batch_source(job.config.rl, worker)
    assert worker
    rl = job.config.rl
    oversampler = None
    if plan and rl.algorithm.dynamic_sampling:
        from deepspeed_rl.trainer.setup.oversampling import build_oversampler

        oversampler = build_oversampler(job, plan, worker.runner)
    sampled_tasks = None
    if plan and job.chooses_rows:
        from deepspeed_rl.curriculum.task_stream import SampledTaskStream

        sampled_tasks = SampledTaskStream(rl, job.sources, job.sampler)
    return RolloutCollector(
        rl, job.sources, worker, heartbeat, job.algorithm, oversampler, sampled_tasks
    )


def launch_rewards(job: Job, stack: ExitStack) -> None:
    """Launches the rewards' processes, which then start up while the model loads."""
    for scorer in job.scorers:
        stack.callback(scorer.close)
        scorer.launch()


def start_rollout_worker(
    job: Job,
    policy: ModelEngine,
    cache_plan: CachePlan | None,
    heartbeat: Heartbeat,
    stack: ExitStack,
) -> RolloutWorker | None:
    """Starts sampling from `policy`, which must have been verified. `stack` closes it all.

    Returns None for a run that samples nothing, and so has planned no cache.
    """
    _share_fallbacks()
    if cache_plan is None:
        return None
    if is_vllm(job.engine_class):
        from deepspeed_rl.rollout.backends.vllm_settings import configure_vllm

        rollout_config = configure_vllm(job.config.rl)
    else:
        rollout_config = cache_plan.configure_rollout(get_model_spec(find_language_model(policy)))
    if job.model_source.images:
        check_takes_images(job.engine_class)
    engine = build_streaming_engine(
        job.engine_class,
        policy,
        job.model_source.tokenizer,
        rollout_config,
        job.model_source.device,
    )
    stack.callback(engine.shutdown)
    server = EngineServer(engine)
    # A teacher's or a critic's context may be shorter than the policy's.
    server.shorten_context(job.model_source.limits.context)

    auxiliary_config = RolloutConfig(
        use_graph_capture=rollout_config.use_graph_capture,
        kv_cache_tokens=cache_plan.auxiliary_tokens,
    )
    auxiliary_models = _load_auxiliary_models(job, auxiliary_config, server)
    for scorer in job.scorers:
        scorer.start()
    _share_fallbacks()
    runner = _start_runner(job, server, auxiliary_models)
    stack.callback(runner.close)
    return RolloutWorker(job.config.rl, job.sources, server, runner, heartbeat)


def _share_fallbacks() -> None:
    """Turns off, on all ranks and for the rest of the run, each fast path that failed on any."""
    for name, warning in collectives.all_gather_objects(list(fallbacks.failed.items())):
        # Only rank 0's log shows warnings, so it repeats those of the others.
        warn_once(warning)
        fallbacks.turn_off(name)


def _load_auxiliary_models(
    job: Job, rollout_config: RolloutConfig, policy_server: EngineServer
) -> AuxiliaryModels:
    rl = job.config.rl
    models: AuxiliaryModels = {}
    for name, settings in rl.auxiliary_models.items():
        if settings.base_url:
            models[name] = settings
            continue
        path = job.config.model_path(settings.model)
        model = load_model(path, job.deepspeed.dtype, rl.strict_load).model.to(
            job.model_source.device
        )
        engine = build_rollout(rollout_config, model, load_tokenizer(path))
        models[name] = EngineServer(engine, policy_server)
    return models


def _start_runner(job: Job, server: EngineServer, auxiliary_models: AuxiliaryModels) -> TaskRunner:
    rl = job.config.rl
    keywords: dict[str, Any] = {
        "sampling": rl.sampling,
        "eval_sampling": rl.eval_sampling,
        "timeout": rl.timeout,
        "auxiliary_models": auxiliary_models,
        "tool_parser": job.tool_parser,
        "images": job.model_source.images,
    }
    if not rl.ray:
        return WorkflowRunner(server, **keywords)
    # These are sent to each actor once, instead of with every task.
    shared_objects = []
    for source in job.sources:
        shared_objects += [source.workflow, source.reward]
    return import_integration("ray.runners").RayRunners(rl.ray, server, shared_objects, **keywords)
