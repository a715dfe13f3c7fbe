"""The probe of the kernels that compare a policy's logits with its teacher's."""

import torch
from torch import Tensor

from deepspeed_rl.kernels.divergence import Teacher, token_divergence
from deepspeed_rl.kernels.logprobs import Head, LogitTransform
from deepspeed_rl.model.forward import get_logit_transform
from deepspeed_rl.model.policy import ActionModel
from deepspeed_rl.self_test.probe import Inputs, Probe, run_probes
from deepspeed_rl.self_test.vocabulary import ROWS

TEMPERATURE = 0.7
# At this spread a few ids hold most of the probability, as they do in a trained model.
LOGIT_SPREAD = 3


def run_divergence(
    inputs: Inputs,
    beta: float,
    vocab_size: int,
    transform: LogitTransform,
    teacher_vocab_size: int,
    teacher_transform: LogitTransform,
) -> list[Tensor]:
    """The hidden states are the identity, so both sides get exactly the same logits."""
    logits = LOGIT_SPREAD * inputs.draw(max(vocab_size, teacher_vocab_size), ROWS)
    teacher_logits = logits + inputs.draw(*logits.shape)
    weight = inputs.cast(logits[:vocab_size])
    hidden = inputs.cast(torch.eye(ROWS))
    targets = inputs.upload(logits[:vocab_size].argmax(0))
    head = Head(weight, None, transform._replace(temperature=TEMPERATURE), False, 0)
    teacher_weight = inputs.cast(teacher_logits[:teacher_vocab_size])
    teacher_transform = teacher_transform._replace(temperature=TEMPERATURE)
    teacher = Teacher(hidden, teacher_weight, None, teacher_transform)

    def compute_divergence() -> Tensor:
        return token_divergence(hidden, head, targets, teacher, beta, is_only_loss=True)[2]

    return inputs.run(compute_divergence, [weight], with_gradients=True)


def verify_divergence(
    policy: ActionModel, teacher: ActionModel, beta: float, device: torch.device, fp32_head: bool
) -> None:
    """Tests the kernels at both models' sizes. They belong to the fast path `logprobs`."""
    if device.type != "cuda" or not policy.spec.can_pack:
        return
    teacher_transform = LogitTransform()
    if teacher.spec.can_pack:
        teacher_transform = get_logit_transform(teacher.model)
    arguments = (
        beta,
        policy.spec.vocab_size,
        get_logit_transform(policy.model),
        teacher.spec.vocab_size,
        teacher_transform,
    )
    dtype = torch.float32 if fp32_head else policy.model.dtype
    run_probes([Probe("logprobs", run_divergence, arguments, dtype)], device)
