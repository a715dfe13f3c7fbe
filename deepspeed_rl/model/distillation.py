"""The heads' part of distillation on logits. `Policy.forward` calls it, once for each model.

The teacher's pass stops before its head. The student's pass then applies both heads, in chunks.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from deepspeed_rl.kernels.divergence import Divergence, Teacher, forward_torch, token_divergence
from deepspeed_rl.kernels.gather import gather_rows
from deepspeed_rl.kernels.logprobs import Head, LogitTransform
from deepspeed_rl.kernels.padding import upload
from deepspeed_rl.model.layouts import Ints

if TYPE_CHECKING:
    from deepspeed_rl.model.sampling_masks import BatchMasks


class TeacherOutput(NamedTuple):
    """What the teacher's logits are computed from. Actions with a common prefix share a state."""

    teacher: Teacher
    state_of_action: Tensor  # [actions], on the CPU: a row of `teacher.hidden`.

    @classmethod
    def from_states(
        cls, head_module: nn.Module, hidden: Tensor, state_indices: Ints, temperature: float
    ) -> "TeacherOutput":
        """`hidden` has the states of all tokens, and `state_indices` the one before each action."""

        def keep_head(states: Tensor, head: Head) -> Teacher:
            # ZeRO-3 empties the parameters after this call, but these views keep the values.
            bias = None if head.bias is None else head.bias.detach()
            return Teacher(states, head.weight.detach(), bias, head.transform)

        unique, state_of_action = np.unique(state_indices, return_inverse=True)
        hidden = hidden.index_select(0, upload(unique, hidden.device))
        teacher = head_module(hidden, None, temperature, apply=keep_head)
        return cls(teacher, torch.from_numpy(state_of_action))

    @classmethod
    def from_logits(cls, logits: Tensor, temperature: float) -> "TeacherOutput":
        """A teacher that cannot pack its rows has all its logits, [actions, vocab_size]."""
        teacher = Teacher(logits, None, None, LogitTransform(temperature=temperature))
        return cls(teacher, torch.arange(len(logits)))


class Distillation(NamedTuple):
    """What the student's pass compares itself with. See `token_divergence` for the last two."""

    teacher_output: TeacherOutput
    beta: float
    is_only_loss: bool

    def compare_states(
        self,
        head_module: nn.Module,
        hidden: Tensor,
        state_indices: Ints,
        actions: Ints,
        temperature: float,
        masks: "BatchMasks | None" = None,
    ) -> Tensor:
        """Returns `token_divergence` for each action, given the student's states of all tokens.

        With `masks`, a further row has the log-probabilities within them.
        """
        device = hidden.device
        # An action that repeats after the same prefix in both models is scored once.
        teacher_states = self.teacher_output.state_of_action.numpy()
        _, pairs = np.unique((state_indices << 32) | actions, return_inverse=True)
        triples = (pairs << 32) | teacher_states
        if masks:
            triples = masks.distinguish(triples)
        _, unique, inverse = np.unique(triples, return_index=True, return_inverse=True)
        teacher = self._select_teacher_states(teacher_states[unique])
        targets = upload(actions[unique], device)

        def compare(states: Tensor, head: Head) -> Tensor:
            mask = masks.select(unique) if masks else None
            return token_divergence(
                states, head, targets, teacher, self.beta, self.is_only_loss, mask
            )

        hidden = gather_rows(hidden, upload(state_indices[unique], device))
        results = head_module(hidden, None, temperature, apply=compare)
        return results.index_select(1, upload(inverse, device))

    def compare_logits(self, logits: Tensor, temperature: float, in_fp32: bool) -> Tensor:
        """Returns the divergence and the reverse KL of a student that has all its logits."""
        teacher = self._select_teacher_states(self.teacher_output.state_of_action.numpy())
        with torch.no_grad():
            teacher_logits = teacher.compute_logits(slice(None), logits.shape[1], in_fp32)
        transform = LogitTransform(temperature=temperature)
        divergence = Divergence(self.beta, transform, teacher.transform)
        return forward_torch(logits, teacher_logits, divergence)[:2]

    def _select_teacher_states(self, indices: Ints) -> Teacher:
        teacher = self.teacher_output.teacher
        hidden = teacher.hidden.index_select(0, upload(indices, teacher.hidden.device))
        return teacher._replace(hidden=hidden)
