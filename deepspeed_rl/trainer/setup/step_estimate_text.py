"""The dry run's lines on time: the estimate, what it assumes and what it omits."""

import textwrap
from collections.abc import Iterator

from deepspeed_rl.config.optimizer import offloads
from deepspeed_rl.memory.plan import MemoryPlan
from deepspeed_rl.rollout.hybrid.engine import HybridEngineRollout
from deepspeed_rl.speed.rates import TOO_SMALL_TO_MEASURE, Rates, find_rates, get_published_rates
from deepspeed_rl.trainer.setup.job import Job
from deepspeed_rl.trainer.setup.step_estimate import EFFICIENCY, StepEstimate, may_fall_back
from deepspeed_rl.trainer.setup.uncounted_settings import list_uncounted_settings


def describe_step_time(job: Job, plan: MemoryPlan) -> str:
    """Returns the estimate for the named card or the device at hand, or why there is none."""
    dtype = job.deepspeed.dtype
    if job.supervised and not job.supervised.sample_rows():
        return "time:     not estimated, since the lengths of the training rows are not known"
    if job.cluster.card:
        return describe_estimate(job, plan, get_published_rates(job.cluster.card, dtype))
    if job.cluster.gpu_gib:
        return "time:     not estimated. Name the GPU with --card"
    rates = find_rates(job.model_source.device, dtype, plan.holdings.policy.spec.num_parameters)
    if not rates:
        return f"time:     not estimated, since {TOO_SMALL_TO_MEASURE}. --card names a GPU"
    return describe_estimate(job, plan, rates)


def describe_estimate(job: Job, plan: MemoryPlan, rates: Rates) -> str:
    """Returns the estimate for a device with these rates."""
    oversamples = False
    if job.config.rl.algorithm.dynamic_sampling:
        from deepspeed_rl.trainer.setup.oversampling import predict_oversampling

        oversamples = predict_oversampling(job, plan)
    estimate = StepEstimate(job, plan, rates, oversamples)
    seconds = sum(phase.estimate for phase in estimate.phases)
    least = sum(phase.floor for phase in estimate.phases)
    steps = job.config.rl.steps
    lines = [
        f"time:     about {_format_seconds(seconds)} a step and "
        f"{_format_seconds(steps * seconds)} for {steps:,}, by estimate. "
        f"The floor is {_format_seconds(least)} a step"
    ]
    for phase in estimate.phases:
        line = f"  {phase.name:<14}{_format_seconds(phase.estimate):>10}  {phase.note}"
        lines.append(line.rstrip())
    assumptions = [
        f"{EFFICIENCY:.0%} of {rates}",
        *_list_batch_assumptions(job, estimate.prompt_tokens, oversamples),
        *_list_engine_assumptions(job, plan, estimate),
    ]
    for label, parts in ("assumes", assumptions), ("omits", _list_omissions(job, plan, rates)):
        lines += textwrap.wrap(
            "; ".join(parts), 100, initial_indent=f"  {label:<8}", subsequent_indent=" " * 10
        )
    return "\n".join(lines)


def _list_batch_assumptions(job: Job, prompt_tokens: int, oversamples: bool) -> Iterator[str]:
    rl = job.config.rl
    if job.supervised:
        yield "rows of the mean length"
        yield "no common prefix between rows"
        return
    if any(source.table for source in job.sources):
        yield f"prompts of {prompt_tokens:,} tokens"
    else:
        yield "prompts of one token, since an environment's are not known yet"
    yield f"replies of the full {rl.sampling.max_new_tokens:,}"
    yield "no common prefix but a group's prompt"
    has_workflow = any(source.workflow for source in job.sources)
    if has_workflow:
        yield "one turn an episode"
    if rl.algorithm.dynamic_sampling:
        yield "a signal in half of the groups"
    else:
        yield "a signal in every group"
    if has_workflow and oversamples and rl.algorithm.oversampling is None:
        yield "workflows and environments without a state, as oversampling needs"


def _list_engine_assumptions(job: Job, plan: MemoryPlan, estimate: StepEstimate) -> Iterator[str]:
    if estimate.decodes and not issubclass(job.engine_class, HybridEngineRollout):
        yield "an engine as fast as the hybrid engine"
    if estimate.decodes and plan.holdings.on_gpu and not estimate.has_graphs:
        yield "decoding without CUDA graphs"
    if not may_fall_back(plan.holdings.policy.spec):
        yield "no fallback at start-up"


def _list_omissions(job: Job, plan: MemoryPlan, rates: Rates) -> Iterator[str]:
    holdings = plan.holdings
    specs = [shapes.spec for shapes in holdings.shapes_by_name.values()]
    yield from ("start-up", "evaluation", "checkpoints")
    if not job.supervised:
        yield "rewards"
    yield "the bytes of activations and of summing gradients"
    if any(source.workflow for source in job.sources):
        yield "tools and environments, and what they add to a prompt"
    if job.teacher_context:
        yield "the teacher's context"
    if job.model_source.images:
        yield "the vision tower"
    if any(map(may_fall_back, specs)):
        yield "unpacked batches and the slower 'hf' engine, to which a model may fall back"
    if any(not mixer.trains_on_prefix_tree for spec in specs for mixer in spec.mixers.values()):
        yield "the mixers' own code, which repeats a shared prompt and may go token by token"
    if holdings.is_quantized:
        yield "unpacking the weights in 4 bits"
    if holdings.tensor_parallel > 1:
        yield "reading the weights that tensor_parallel leaves whole on every rank"
    has_offload = any(offloads(job.deepspeed.config, what) for what in ("optimizer", "param"))
    if has_offload or plan.batches.activation_offload_bytes:
        yield "offloading"
    if job.cluster.ranks > 1:
        yield "a slower network between machines" if rates.link else "traffic"
    if keys := list_uncounted_settings(job.config.rl, job.deepspeed, holdings.on_gpu):
        yield f"the effect of {', '.join(keys)}"


def _format_seconds(seconds: float) -> str:
    if seconds >= 7200:
        return f"{seconds / 3600:,.1f} h"
    if seconds >= 100:
        return f"{seconds / 60:.1f} min"
    return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"
