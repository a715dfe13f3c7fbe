"""Distillation on logits: the term of the loss that compares the policy with its teacher."""

from collections.abc import Sequence

import torch
from torch import Tensor

from deepspeed_rl.config.algorithm import AlgorithmSettings
from deepspeed_rl.model.distillation import Distillation
from deepspeed_rl.model.policy import Row, StudentOutput
from deepspeed_rl.trainer.dispatch import DUMMY_ROW, MicroBatch
from deepspeed_rl.trainer.learner import ModelEngine, UseReference


class DivergenceLoss:
    """Runs the teacher on each micro-batch just before the policy, so nothing of it is stored."""

    # These are means over actions.
    METRICS = ("divergence", "kl/teacher")

    def __init__(self, use_teacher: UseReference, settings: AlgorithmSettings) -> None:
        beta = settings.divergence_beta
        assert beta is not None
        self._use_teacher = use_teacher
        self._beta = beta
        self._weight = settings.teacher_weight or 1.0
        has_other_terms = settings.kl_coef or settings.entropy_coef
        self._is_only_loss = settings.advantage == "teacher" and not has_other_terms

    @property
    def is_teacher_padded(self) -> bool:
        """True if the teacher cannot pack, and so shares no prompt between rows."""
        with self._use_teacher() as teacher:
            return not teacher.spec.can_pack

    def forward(
        self,
        policy: ModelEngine,
        batch: MicroBatch,
        device: torch.device,
        expert_loads: Sequence[Tensor] | None = None,
    ) -> StudentOutput:
        """Runs both models on a micro-batch. All ranks call it."""
        # A batch without samples has only the dummy row.
        rows = [sample.teacher_row or sample.row for sample in batch.samples] or batch.rows
        with torch.no_grad(), self._use_teacher() as teacher:
            teacher_rows = [self._adapt_row(row, teacher) for row in rows]
            teacher_output = teacher(teacher_rows, device, is_teacher=True)
        distillation = Distillation(teacher_output, self._beta, self._is_only_loss)
        return policy(batch.rows, device, expert_loads, distillation=distillation)

    def compute(self, output: StudentOutput, batch: MicroBatch) -> Tensor:
        """Returns the micro-batch's part of the term, as a scalar.

        It has no importance weight, since it does not depend on which token was sampled.
        """
        weights = batch.values["weights"] * batch.values["is_taught"]
        return self._weight * (weights * output.divergence).sum()

    def sum_metrics(self, output: StudentOutput, batch: MicroBatch) -> Tensor:
        """Returns each of `METRICS`, summed over the actions that the teacher teaches."""
        values = torch.stack((output.divergence.detach(), output.reverse_kl))
        return (values * batch.values["is_taught"]).sum(1)

    def _adapt_row(self, row: Row, teacher: ModelEngine) -> Row:
        """The teacher chooses its own experts, and reads an id that it lacks as its last one.

        Such an id is padding of the policy's head, which no text has and a trained model avoids.
        """
        if row is DUMMY_ROW:
            return row
        tokens = row.tokens.clip(max=teacher.spec.vocab_size - 1)
        return row._replace(tokens=tokens, routed_experts=None)
