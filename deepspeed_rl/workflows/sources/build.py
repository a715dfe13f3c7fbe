"""Builds a run's sources from its config: first the workflow, then the data, then the reward."""

from deepspeed_rl.config.tasks import TaskSettings
from deepspeed_rl.errors import InputError
from deepspeed_rl.rewards.reward import Reward
from deepspeed_rl.seeds import derive_seed
from deepspeed_rl.workflows.sources.context import SourceContext, UserObjects
from deepspeed_rl.workflows.sources.load_data import TableLoader
from deepspeed_rl.workflows.sources.load_reward import (
    check_group_size,
    check_reward_fits,
    choose_default_reward,
)
from deepspeed_rl.workflows.sources.load_workflow import load_workflow
from deepspeed_rl.workflows.sources.source import Source
from deepspeed_rl.workflows.workflow import BuiltinWorkflow, Environment, WorkflowLike

# These advantage estimators never read a reward.
_ADVANTAGES_WITHOUT_REWARD = ("teacher", "one")


def build_sources(given: UserObjects, context: SourceContext) -> list[Source]:
    """Returns a source for each entry of `rl.sources`, or the one that `rl` itself describes.

    Raises:
        InputError: If the data, workflow and reward of a source do not fit together.
    """
    rl = context.rl
    if not rl.sources:
        source = _build_source("", 1, rl, "rl", given, context)
        source.row_order = given.row_order
        return [source]
    if any(value is not None for name, value in vars(given).items() if name != "sampler"):
        raise InputError(
            "With rl.sources, each source names its own data, reward and workflow. "
            "Pass none to Trainer."
        )
    return [
        _build_source(entry.name, entry.weight or 1, entry, f"rl.sources.{index}", given, context)
        for index, entry in enumerate(rl.sources)
    ]


def _build_source(
    name: str,
    weight: float,
    settings: TaskSettings,
    config_key: str,
    given: UserObjects,
    context: SourceContext,
) -> Source:
    rl = context.rl
    shuffle_seed = derive_seed(rl.seed, name) if name else rl.seed
    if rl.algorithm.is_supervised:
        from deepspeed_rl.workflows.sources.given_batches import build_batches_source
        from deepspeed_rl.workflows.sources.supervised import build_supervised_source

        if batches_source := build_batches_source(settings, config_key, given, context):
            return batches_source
        return build_supervised_source(
            name, weight, settings, config_key, shuffle_seed, given, context
        )
    source = Source(name, weight, settings, config_key, shuffle_seed)

    source.workflow = load_workflow(settings, config_key, given, context)
    env = source.workflow if isinstance(source.workflow, Environment) else None
    needs_data = _needs_data(source.workflow)
    source.reward_spec = given.reward or settings.reward
    if env and source.reward_spec and not env.accepts_rewards:
        raise InputError(f"{config_key}.env gives its own rewards. Remove {config_key}.reward.")

    loader = TableLoader(settings.data, config_key, given, env, context)
    source.lacks_data = needs_data and not loader.has_train_data
    if not loader.has_eval_data:  # With evaluation data, the source can at least be evaluated.
        source.check_trainable()
    source.table, source.stream = loader.load_train_data()
    eval_tables = loader.load_eval_tables()
    tables = [table for table in (source.table, *eval_tables.values()) if table]

    needs_reward = needs_data and rl.algorithm.advantage not in _ADVANTAGES_WITHOUT_REWARD
    if tables and needs_reward and not source.reward_spec:
        resumed_rewards = context.stored_identity.get(f"the rewards of {source.title}")
        source.reward_spec, reason = choose_default_reward(tables[0], resumed_rewards)
        source.reward_note = f", chosen {reason}"
    if source.reward_spec:
        build_scorer = given.conventions.build_scorer if given.conventions else None
        source.reward = Reward(source.reward_spec, context.rewards, build_scorer)
        check_group_size(source.reward, rl.sampling.n_samples_per_prompt)
        for table in tables:
            check_reward_fits(source.reward, table, context.vocabulary)

    for set_name, table in eval_tables.items():
        source.eval_sets[set_name] = source.make_eval_tasks(table)
        source.too_long_to_evaluate += len(table.overlong)
    if env and env.settings.eval_episodes and not tables:
        episodes = range(env.settings.eval_episodes)
        source.eval_sets[""] = [source.make_task_without_row() for _ in episodes]
    return source


def _needs_data(workflow: WorkflowLike | None) -> bool:
    """Returns whether tasks must have a prompt. A user's workflow may work from the seed alone."""
    if isinstance(workflow, BuiltinWorkflow):
        return workflow.needs_data
    return workflow is None
