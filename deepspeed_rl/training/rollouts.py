"""Starts what generates: the engine, auxiliary models and the workflow runners."""

from contextlib import ExitStack
from typing import Any

from ..model.limits import ModelLimits
from ..model.loading import load_model, load_tokenizer
from ..model.twin import language_model
from ..rollout import RolloutConfig, build_rollout
from ..rollout.adapter import BatchAdapter
from ..rollout.server import EngineServer
from ..rollout.streaming import StreamingEngine
from ..workflows.ray_runners import RayRunners
from ..workflows.runner import WorkflowRunner
from . import ranks
from .collector import Collector
from .deepspeed_config import dtype_of
from .job import Job
from .watch import Watch

AUXILIARY_CACHE = 32768  # tokens; the policy's cache sizes itself from what is free


def launch_rewards(job: Job, stack: ExitStack) -> None:
    """Their processes start while the model loads."""
    for reward in filter(None, (source.reward for source in job.sources)):
        stack.callback(reward.close)
        reward.launch()


def start_rollouts(
    job: Job, policy: Any, rollout_class: Any, watch: Watch, stack: ExitStack
) -> tuple[StreamingEngine, Collector]:
    """`policy` is an engine or a model. `stack` closes them."""
    rl = job.config.rl
    ranks.meet()
    rollout = rollout_class(policy, job.tokenizer, job.rollout_config, **rl.rollout.options)
    stack.callback(rollout.shutdown)
    if not isinstance(rollout, StreamingEngine):
        model = language_model(policy)
        limits = ModelLimits.of(model.config, job.tokenizer, model.generation_config)
        rollout = BatchAdapter(rollout, job.tokenizer, limits, job.rollout_config, job.device)
    server, auxiliary = EngineServer(rollout), dict[str, Any](rl.auxiliary_models)
    server.max_tokens = min(server.max_tokens, job.limits.context)  # a teacher's may be shorter
    for name, settings in rl.auxiliary_models.items():
        if not settings.base_url:
            path = job.model_path(settings.model)
            guest = load_model(path, dtype_of(job.deepspeed), rl.strict_load).model.to(job.device)
            config = RolloutConfig(use_graph_capture=rl.rollout.use_graph_capture, kv_cache_tokens=AUXILIARY_CACHE)
            auxiliary[name] = EngineServer(build_rollout(config, guest, load_tokenizer(path)), server)
    options: dict[str, Any] = {"sampling": rl.sampling, "timeout": rl.timeout, "auxiliary_models": auxiliary}
    options["eval_sampling"] = rl.eval_sampling
    for reward in filter(None, (source.reward for source in job.sources)):
        reward.start()
    shared = [each for source in job.sources for each in (source.workflow, source.reward)]
    runner = RayRunners(rl.ray, server, shared, **options) if rl.ray else WorkflowRunner(server, **options)
    collector = Collector(rl, job.sources, server, runner, watch)
    stack.callback(collector.close)
    return rollout, collector
