"""Takes optimizer steps on a model that DeepSpeed trains."""

import functools
import math
import statistics
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, TypeAlias

import torch
import torch.distributed as dist
from deepspeed import DeepSpeedEngine
from torch import Tensor

from deepspeed_rl.config.optimizer import sums_gradients_in_place
from deepspeed_rl.distributed.zero import get_stage0_loss_scale
from deepspeed_rl.errors import InputError
from deepspeed_rl.model.policy import ActionModel
from deepspeed_rl.model.spec import ModelSpec
from deepspeed_rl.trainer.dispatch import MicroBatch
from deepspeed_rl.trainer.gradient_sums import reduce_once, sum_into_partitions, use_flat_norm

if TYPE_CHECKING:
    from deepspeed_rl.model.io.lora_dropout import LoraDropout

# A model that is called with `(rows, device)`. A frozen one has an engine only under ZeRO-3.
ModelEngine: TypeAlias = DeepSpeedEngine | ActionModel
# Opens a context that gives the policy as it started.
UseReference: TypeAlias = Callable[[], AbstractContextManager[ModelEngine]]

# fp16 may skip this many updates while it searches for its loss scale.
LOSS_SCALE_SEARCH_UPDATES = 20


class Learner:
    """A model that DeepSpeed trains: the policy, or the critic. All ranks call its methods.

    Attributes:
        name: Names the model in messages, and its folder in a checkpoint.
        skipped_in_a_row: How many of the latest updates were skipped for not being finite.
        on_update: If set, it is called before each optimizer step.
        dropout: If set, it is on in the passes of `update`, and in no others.
    """

    def __init__(self, name: str, engine: DeepSpeedEngine, reduces_once: bool = False) -> None:
        """With `reduces_once`, ZeRO-2 reduces once an update, at the cost of whole gradients."""
        self.name = name
        self.engine = engine
        self.model_spec: ModelSpec = engine.module.spec
        self.skipped_in_a_row = 0
        self.on_update: Callable[[], None] | None = None
        self.dropout: LoraDropout | None = None
        self._reduces_once = reduces_once
        self._grad_norms: list[float | None] = []

    def update(
        self,
        compute_loss: Callable[[MicroBatch], Tensor],
        micro_batches: Sequence[MicroBatch],
        before_step: Callable[[], None] | None = None,
    ) -> float:
        """Takes one optimizer step on the sum of the losses of all ranks' micro-batches.

        Args:
            compute_loss: Runs the forward pass on a micro-batch, and returns a scalar.
            micro_batches: This rank's. All ranks must have equally many.
            before_step: Is called after the backward passes. By raising, it prevents the step.

        Returns:
            The gradient's norm, or NaN if the step was skipped.
        """
        self._accumulate_gradients(compute_loss, micro_batches)
        if before_step:
            before_step()
        if self.on_update:
            self.on_update()
        grad_norm = self._apply_gradients()
        self._grad_norms.append(grad_norm)
        if grad_norm is None:
            self.skipped_in_a_row += 1
            return math.nan
        self.skipped_in_a_row = 0
        return grad_norm

    def _accumulate_gradients(
        self, compute_loss: Callable[[MicroBatch], Tensor], micro_batches: Sequence[MicroBatch]
    ) -> None:
        engine = self.engine
        with self._sum_gradients(len(micro_batches)):
            for index, batch in enumerate(micro_batches):
                engine.set_gradient_accumulation_boundary(batch is micro_batches[-1])
                with self._enable_dropout(index):
                    self._backward(compute_loss(batch))

    def _sum_gradients(self, num_micro_batches: int) -> AbstractContextManager[None]:
        if sums_gradients_in_place(self.engine.config, dist.get_world_size()):
            return sum_into_partitions(self.engine)
        if self._reduces_once and num_micro_batches > 1:
            return reduce_once(self.engine)
        return nullcontext()

    def _enable_dropout(self, batch_index: int) -> AbstractContextManager[None]:
        if not self.dropout:
            return nullcontext()
        # A checkpoint holds the number of updates, so a resumed run draws the same masks.
        return self.dropout.enable(self.engine.global_steps, dist.get_rank(), batch_index)

    def _backward(self, loss: Tensor) -> None:
        # DeepSpeed averages over the ranks, and we want the sum. A loss that is not finite gets a
        # gradient of NaN, which all ranks then see without a further collective.
        loss = loss * torch.where(loss.isfinite(), dist.get_world_size(), torch.nan)
        loss_scale = get_stage0_loss_scale(self.engine)
        if loss_scale != 1:
            # DeepSpeed's `step` always divides by the scale, but its `backward` multiplies by it
            # only under ZeRO.
            loss.register_hook(functools.partial(torch.full_like, fill_value=loss_scale))
        self.engine.backward(loss, scale_wrt_gas=False)

    def _apply_gradients(self) -> float | None:
        """Returns the gradient's norm. If it is not finite, all ranks skip the step: then None."""
        engine = self.engine
        grad_norm = None
        if not engine.zero_optimization_stage():
            # Without ZeRO, DeepSpeed reports no norm, and only in fp16 does it skip a bad step.
            parameters = engine.module.parameters()
            gradients = [each.grad.float() for each in parameters if each.grad is not None]
            grad_norm = torch.nn.utils.get_total_norm(gradients) / get_stage0_loss_scale(engine)
            # In 16 bits these are copies, which must not add to the optimizer step's peak memory.
            del gradients
            if not grad_norm.isfinite() and not engine.fp16_enabled():
                engine.zero_grad()
                return None
        with use_flat_norm(engine):
            engine.step()
        if not engine.was_step_applied():
            return None
        if grad_norm is None:
            grad_norm = engine.get_global_grad_norm()
        return float(grad_norm)

    def pop_grad_norms(self) -> tuple[float, int]:
        """Returns the mean gradient norm and the number of skipped updates since the last call."""
        applied = [norm for norm in self._grad_norms if norm is not None]
        num_skipped = len(self._grad_norms) - len(applied)
        self._grad_norms = []
        return statistics.fmean(applied or [math.nan]), num_skipped

    def check_skipped_updates(self, limit: int) -> None:
        """Stops the run once `limit` updates in a row have been skipped."""
        if self.engine.fp16_enabled():
            limit += LOSS_SCALE_SEARCH_UPDATES
        if self.skipped_in_a_row >= limit:
            raise InputError(
                f"The {self.name}'s loss or gradient was not finite in {self.skipped_in_a_row} "
                "updates in a row, so training stops. None of them changed the weights. Look for "
                "huge rewards in samples.jsonl, or lower optimizer.params.lr. "
                "rl.max_skipped_updates sets the limit."
            )
