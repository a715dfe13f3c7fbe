"""What a reference, a teacher and a critic add to a step. Plain GRPO has none of them."""

import torch
from torch import Tensor

from deepspeed_rl.algorithms import losses
from deepspeed_rl.algorithms.advantages import Rollouts
from deepspeed_rl.config.algorithm import AlgorithmSettings
from deepspeed_rl.distributed import collectives
from deepspeed_rl.model.policy import CriticOutput
from deepspeed_rl.monitoring.logs import Metrics
from deepspeed_rl.trainer.algorithm import Algorithm
from deepspeed_rl.trainer.dispatch import MicroBatch, return_to_origin
from deepspeed_rl.trainer.learner import Learner, ModelEngine
from deepspeed_rl.trainer.setup.models import Models
from deepspeed_rl.trainer.step_data import StepData


def run_auxiliary_models(
    models: Models, algorithm: Algorithm, data: StepData, rollouts: Rollouts
) -> tuple[Tensor | None, Metrics]:
    """Runs the forward passes that the advantages depend on, and stores results in `rollouts`.

    Returns:
        The reference's log-probabilities, [actions], if there is a KL term; and metrics.
    """
    settings = algorithm.settings
    metrics: Metrics = {}
    reference_logprobs = None
    if settings.kl_coef:
        with models.use_reference() as reference:
            reference_logprobs = forward_all_actions(reference, data)

    has_kl_reward = settings.kl_coef and settings.kl_in == "reward"
    # A divergence is a term of the loss, so its teacher runs in the update.
    runs_teacher = settings.teacher and settings.divergence is None
    if runs_teacher or has_kl_reward:
        old_logprobs = forward_all_actions(models.policy.engine, data, replays_experts=True)
        rollouts.old_logprobs = old_logprobs
    if runs_teacher:
        with models.use_teacher() as teacher:
            teacher_logprobs = forward_all_actions(teacher, data, is_teacher=True)
        is_taught = data.is_taught
        rollouts.teacher_logprobs = torch.where(is_taught, teacher_logprobs, old_logprobs)
        log_ratios = old_logprobs - teacher_logprobs
        metrics["kl/teacher"] = collectives.all_reduce_mean(log_ratios[is_taught])
    if has_kl_reward:
        assert reference_logprobs is not None
        penalty = losses.estimate_kl(old_logprobs, reference_logprobs, settings)
        metrics |= algorithm.subtract_kl(rollouts, penalty)

    if models.critic:
        rollouts.values = forward_all_actions(models.critic.engine, data)
    return reference_logprobs, metrics


@torch.no_grad()
def forward_all_actions(
    engine: ModelEngine, data: StepData, replays_experts: bool = False, is_teacher: bool = False
) -> Tensor:
    """Returns a policy's log-probabilities or a critic's values: [actions], in float64.

    All ranks call it. They share the work, and each gets the results for its own actions.
    A teacher skips the actions that it does not teach, and their results are 0.
    """
    actions = data.is_taught if is_teacher else torch.ones(data.num_actions, dtype=torch.bool)
    micro_batches = data.pack(
        actions,
        engine.spec,
        {},
        replays_experts=replays_experts,
        reader="teacher" if is_teacher else "policy",
    )
    outputs = []
    for batch in micro_batches:
        output = engine(batch.rows, data.device)
        outputs.append(output.values if isinstance(output, CriticOutput) else output.logprobs)
    results = torch.zeros(data.num_actions, dtype=torch.float64)
    for first_action, values in return_to_origin(micro_batches, outputs).items():
        results[first_action : first_action + len(values)] = torch.from_numpy(values)
    return results


def train_critic(
    critic: Learner,
    settings: AlgorithmSettings,
    data: StepData,
    old_values: Tensor,
    advantages: Tensor,
    weights: Tensor,
) -> Metrics:
    """Fits the critic's values to the returns, with the same mini-batches as the policy.

    Args:
        old_values: [actions], the critic's values before this step.
        advantages: [actions], before any whitening.
        weights: [actions], each action's weight in its update's loss.
    """
    returns = advantages + old_values
    loss_mask = weights != 0

    def compute_loss(batch: MicroBatch) -> Tensor:
        values = critic.engine(batch.rows, data.device).values
        loss = losses.value_loss(
            values, batch.values["old_values"], batch.values["returns"], settings.critic.value_clip
        )
        return (batch.values["weights"] * loss).sum()

    inputs = {"weights": weights, "old_values": old_values, "returns": returns}
    mini_batches = []
    for mask in data.split_mini_batches():
        mini_batches.append(data.pack(mask & loss_mask, critic.model_spec, inputs))
    for _ in range(settings.epochs):
        for micro_batches in mini_batches:
            critic.update(compute_loss, micro_batches)

    grad_norm, skipped_updates = critic.pop_grad_norms()
    errors = (returns - old_values)[loss_mask]
    return {
        "value/mean": collectives.all_reduce_mean(old_values[loss_mask]),
        "value/error": collectives.all_reduce_mean(errors.square()),
        "value/grad_norm": grad_norm,
        "updates/skipped": skipped_updates,
    }
