"""What a run says about itself when it starts, and in a dry run."""

import json
from collections.abc import Iterator
from dataclasses import replace

from deepspeed_rl.config.algorithm import PRESET_KEYS, get_preset_value
from deepspeed_rl.config.reading import Config
from deepspeed_rl.data.columns import format_path
from deepspeed_rl.data.tasks import TaskTable
from deepspeed_rl.errors import InputError
from deepspeed_rl.machine.cards import CardSpec
from deepspeed_rl.memory.holdings import Cluster
from deepspeed_rl.plugins import get_object_name
from deepspeed_rl.redaction import scrub
from deepspeed_rl.trainer.setup.job import Job, prepare_job
from deepspeed_rl.trainer.setup.step_estimate_text import describe_step_time
from deepspeed_rl.workflows.runner import WorkflowRunner
from deepspeed_rl.workflows.sources import Source, UserObjects
from deepspeed_rl.workflows.workflow import Environment

DRY_RUN_EXAMPLES = 3
# Maps each object that can be passed to `Trainer` to the key that it replaces.
_REPLACED_KEYS = {
    "data": "rl.data.train",
    "eval_data": "rl.data.eval",
    "workflow": "rl.workflow",
    "env": "rl.env.id",
    "tools": "rl.tools",
    "row_order": "rl.data.shuffle",
    "sampler": "rl.sampler",
}


def describe_dry_run(job: Job) -> str:
    """Returns the job's summary, with some prompts, its memory plan and a step's time."""
    plan = job.plan_memory()
    text = f"{describe_job(job, DRY_RUN_EXAMPLES)}\n\n{plan}"
    try:
        plan.check()
    except InputError as error:
        # This is no error, because the dry run may be on a smaller machine than the run.
        return f"{text}\nThis would not fit here. {error}"
    return f"{text}\n\n{describe_step_time(job, plan)}"


def describe_dry_run_on(
    config: Config, ranks: int, gpu_gib: float | None, card: CardSpec | None = None
) -> str:
    """Returns the dry run's text for `ranks` ranks, each with a `card` that has `gpu_gib` free."""
    if card and not gpu_gib:
        gpu_gib = card.free_gib
    job = prepare_job(config, None, None, UserObjects(), Cluster(ranks, gpu_gib, card))
    return describe_dry_run(job)


def describe_job(job: Job, num_examples: int) -> str:
    """Returns a few lines on the model and on each data source, with its first prompts.

    Users' text is escaped, so that it cannot control the terminal.
    """
    hardware = f"{job.cluster.ranks} GPUs" if job.cluster.gpu_gib else job.model_source.device.type
    if job.cluster.card:
        hardware = f"{job.cluster.ranks} x {job.cluster.card.name}"
    lines = [
        f"model:    {job.model_source.name}, {job.deepspeed.precision}, "
        f"ZeRO stage {job.deepspeed.stage}, on {hardware}"
    ]
    lines.append(f"method:   {_describe_algorithm(job)}")
    if job.chooses_rows:
        lines.append(f"sampler:  {_describe_sampler(job)}")
    for name in job.config.origin.passed:
        key = _REPLACED_KEYS[name]
        if key in job.config.find_chosen_keys():
            lines.append(f"passed:   {name}, in place of {key}")
    for index, source in enumerate(job.sources):
        if source.name:
            lines.append(f"\nsource:   {source.name!r}, weight {source.weight:g}")
        if isinstance(source.workflow, Environment):
            lines += _describe_environment(job, source, source.workflow, num_examples)
        else:
            lines += _describe_source(job, source, num_examples)
        if job.teacher_context and num_examples:
            lines.append(f"teacher:  reads {job.teacher_context.describe(index):.500}")
    return scrub("\n".join(lines))


def _describe_algorithm(job: Job) -> str:
    """Names the preset, and each switch that makes the run differ from it."""
    rl = job.config.rl
    terms = [rl.algorithm.name]
    for key in PRESET_KEYS:
        value = getattr(rl.algorithm, key)
        if value != get_preset_value(rl.algorithm.name, key):
            terms.append(f"{key} {json.dumps(value)}")
    step_size = rl.prompts_per_step * rl.sampling.n_samples_per_prompt
    updates = rl.algorithm.epochs * step_size // job.deepspeed.update_size
    plural = "" if updates == 1 else "s"
    return f"{', '.join(terms)}; {updates} update{plural} a step"


def _describe_sampler(job: Job) -> str:
    curriculum = job.config.rl.curriculum
    text = get_object_name(job.sampler)
    if curriculum:
        text = f"the curriculum, which skips a row up to {curriculum.max_skip:.0%} of the time"
    without_rows = [repr(each.name) for each in job.sources if each.name and not each.table]
    if without_rows:
        text += f"; not for {', '.join(without_rows)}, without rows"
    return text


def _describe_source(job: Job, source: Source, num_examples: int) -> Iterator[str]:
    if source.workflow:
        yield _describe_workflow(source.workflow)
    if source.reward or not job.supervised:
        yield f"reward:   {_describe_reward(source)}{source.reward_note}"

    num_held_out = sum(len(tasks) for _, tasks in source.iter_held_out())
    if source.lacks_data:
        yield f"rows:     none for training, {num_held_out} for evaluation"
    table = source.table
    if not table:
        return
    counts = f"{len(table) - len(table.overlong)} for training, {num_held_out} for evaluation"
    num_skipped = len(table.overlong) + source.too_long_to_evaluate
    if num_skipped:
        counts += f", {num_skipped} skipped as too long"
    if source.stream:
        counts += "; more are streamed, and none are shuffled"
    yield f"rows:     {counts}"
    if job.supervised:
        yield from job.supervised.describe(source, job.vocabulary, num_examples)
        return
    prompt_column = repr(format_path(table.prompt_path)) if table.prompt_path else "none"
    answer_column = repr(format_path(table.answer_path)) if table.answer_path else "none"
    yield f"columns:  prompt {prompt_column}, answer {answer_column}"
    if table.reward_only_columns:
        yield f"          not in the prompt: {', '.join(map(repr, table.reward_only_columns))}"
    yield f"prompts:  up to {table.longest} tokens"
    yield from _describe_first_rows(job, table, num_examples)


def _describe_workflow(workflow: object) -> str:
    from deepspeed_rl.workflows.tools import ToolUse

    if isinstance(workflow, ToolUse):
        return f"tools:    {', '.join(workflow.tools)}"
    return f"workflow: {get_object_name(workflow)}"


def _describe_reward(source: Source) -> str:
    if not source.reward:
        return "none is set"
    terms = []
    for label, weight in source.reward.weights.items():
        note = " (in training, ranks that average 0.5)" if source.reward.is_rank(label) else ""
        terms.append(f"{weight:g} x {label}{note}")
    return " + ".join(terms).removeprefix("1 x ")


def _describe_first_rows(job: Job, table: TaskTable, count: int) -> list[str]:
    examples: list[str] = []
    for row_index in range(len(table)):
        if len(examples) == count:
            break
        task = table.get(row_index)
        # A row that is too long has no task.
        if task:
            prompt = job.vocabulary.text(task.prompt_ids, special_tokens=True)
            examples.append(f"\n{task.source}\n  prompt: {prompt!r}\n  answer: {task.answer!r}")
    return examples


def _describe_environment(
    job: Job, source: Source, environment: Environment, num_examples: int
) -> Iterator[str]:
    settings = environment.settings
    size = f"{len(source.table)} rows" if source.table else f"at most {settings.max_turns} turns"
    yield f"env:      {settings.id!r}, {size}"
    if num_examples:
        for prompt in _find_first_observations(job, source, num_examples):
            yield f"\n  prompt: {prompt!r}"


def _find_first_observations(job: Job, source: Source, count: int) -> list[str]:
    """Runs a few episodes with empty replies, and returns their prompts."""
    from deepspeed_rl.rollout.backends.stub import StubRollout

    tasks = []
    for index in range(count):
        task = source.get_task(index)
        if task:
            tasks.append(replace(task, task_id=index))
    engine = StubRollout(None, job.model_source.tokenizer, replies="")
    with WorkflowRunner(engine, timeout=job.config.rl.timeout) as runner:
        results = runner.run_tasks(tasks)
    prompts = []
    for status, experiences in results:
        if not status.ok:
            raise InputError(f"The environment fails on an empty reply: {status.message!r}")
        prompts.append(job.vocabulary.text(experiences[0].prompt_ids, special_tokens=True))
    return prompts
