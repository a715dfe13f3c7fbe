"""Chooses the size of micro-batches, and how their activations are kept."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from deepspeed_rl.errors import warn_once
from deepspeed_rl.kernels import fallbacks
from deepspeed_rl.kernels.selection import active_paths
from deepspeed_rl.memory.demand import Demand
from deepspeed_rl.memory.holdings import Holdings
from deepspeed_rl.memory.shapes import FP32
from deepspeed_rl.memory.training import BatchSize, PassOptions, UpdateMemory
from deepspeed_rl.memory.usage import ADVICE, TO_HOLD_LESS
from deepspeed_rl.model.layers.activation_offload import ActivationOffload

if TYPE_CHECKING:
    from deepspeed_rl.memory.distillation import TeacherMemory

MOST_TOKENS = {"cuda": 10240, "cpu": 2048}  # in a micro-batch, by default
FEWEST_TOKENS = 256
# Smaller micro-batches would leave a GPU waiting for the host.
FEWEST_UNCHECKPOINTED_TOKENS = 2048
ACTIVATION_SHARE = 0.7  # of what is left; the rest is for fragmentation and the estimate's error
TILES_PER_BUDGET = 4

# This returns all ranks' values, so that they decide alike.
AllGather = Callable[[list[int]], list[int]]


class BatchPlan:
    """Chooses the size of micro-batches, activation checkpointing and activation offload.

    `step` is what a step trains on, and `context` bounds a sequence whose length is not known.
    """

    def __init__(
        self,
        holdings: Holdings,
        graph_bytes: int,
        step: Demand,
        context: int,
        all_gather: AllGather,
        usual_budget: int | None,
    ) -> None:
        rl = holdings.rl
        self._rl = rl
        self._holdings = holdings
        self._held = holdings.total + graph_bytes
        self._on_gpu = holdings.on_gpu
        self._step = step
        self._longest_sequence = step.sequence_tokens if step.has_known_lengths else context
        self._model_context = context
        self._context_tokens = rl.algorithm.count_context_tokens(step.new_tokens)
        self._all_gather = all_gather
        self._usual_budget = usual_budget
        is_compiled = self._on_gpu if rl.compile is None else rl.compile
        self._options = PassOptions(
            holdings.number_bytes,
            self._on_gpu,
            is_compiled,
            rl.fp32_head,
            rl.fast_paths,
            mask_width=rl.sampling_mask_width or 0,
        )
        self._is_teacher_packed = True
        self._room = min(all_gather([self._find_room()]))

        self._options = self._options._replace(is_checkpointed=self._choose_checkpointing())
        self.token_budget = self._choose_budget()
        self.activation_offload = self._choose_activation_offload()

        whole_gradients = FP32 * max(optimizer.trained for optimizer in holdings.optimizers)
        self.reduces_once = (
            holdings.deepspeed.stage == 2
            and holdings.cluster.ranks > 1
            and self._count_spare_bytes() >= whole_gradients
        )
        self._whole_gradients = whole_gradients if self.reduces_once else 0

        # The logits of this many tokens stay for the backward pass.
        self.kept_logits = self._count_kept_logits()

    @property
    def is_checkpointed(self) -> bool:
        return self._options.is_checkpointed

    @property
    def token_bytes(self) -> int:
        """The activations of one token."""
        return max(update.token_bytes for update in self._updates)

    @property
    def activation_offload_bytes(self) -> int:
        """The activations of the longest single turn, or 0 if that needs no activation offload."""
        sequence = self._step.sequence_tokens
        if self.activation_offload is None or sequence <= self.activation_offload.token_threshold:
            return 0
        return self._updates[0].activation_offload_bytes(
            sequence, self.activation_offload.tile_tokens
        )

    @property
    def peak(self) -> int:
        """All that a GPU holds at the worst moment of an update."""
        batch = self._size_batch(self.token_budget)._replace(kept_logits=self.kept_logits)
        batches = [batch]
        if self.activation_offload and self.activation_offload_bytes:
            batches = [
                batch._replace(activation_offload=self.activation_offload),
                batch._replace(tokens=self.activation_offload.token_threshold),
            ]
        _, in_teacher = self._size_pass_with_context()
        return max(self._held + in_teacher, *map(self._find_peak, batches)) + self._whole_gradients

    @property
    def divergence_bytes(self) -> int:
        """What an evaluation's micro-batch holds while it is compared with the teacher."""
        return self._updates[0].count_divergence_pass(self._max_batch_tokens)

    def allow_for_fallbacks(self, is_packed: bool, is_teacher_packed: bool = True) -> None:
        """Plans a GPU's update again after the self-test, since fallbacks take more memory.

        All ranks must call it, before the policy's engine is built.
        """
        if not self._on_gpu:
            return
        self._is_teacher_packed = is_teacher_packed
        is_compiled = self._options.is_compiled and "compiled_training" not in fallbacks.failed
        self._options = self._options._replace(
            is_packed=is_packed, is_compiled=is_compiled, paths=active_paths()
        )
        self._room = min(self._all_gather([self._find_room()]))
        if not self.is_checkpointed and max(self._all_gather([self._choose_checkpointing()])):
            self._options = self._options._replace(is_checkpointed=True)
        budget = min(self._all_gather([self._choose_budget()]))
        if budget < self.token_budget:
            self.token_budget = budget
            self.kept_logits = 0
        self.kept_logits = min(self.kept_logits, self._count_kept_logits())
        self.activation_offload = self._choose_activation_offload() if is_packed else None

    def check(self, margin: float) -> None:
        """On a GPU, refuses sizes of its own choice that cannot fit. Otherwise it only warns."""
        holdings = self._holdings
        sequence = self._step.sequence_tokens
        warning = (
            f"A sequence of the full {sequence:,} tokens may not fit while training. "
            f"{ADVICE['training']}."
        )
        if not self._on_gpu:
            if (self.activation_offload_bytes or sequence * self.token_bytes) > self._room:
                warn_once(warning)
            return
        empty_batch = BatchSize(tokens=0, actions=0, rows=0, micro_batches=2)
        without_tokens = int(margin * self._find_peak(empty_batch))
        what = "Weights, gradients and the optimizer, with DeepSpeed's buffers,"
        holdings.require(
            what, without_tokens, f"Lower zero_optimization.reduce_bucket_size, {TO_HOLD_LESS}"
        )
        needed = int(margin * self.peak)
        if self._rl.micro_batch_tokens is None and self._rl.activation_checkpointing is not False:
            what = f"Training's state and the activations of one sequence, {sequence:,} tokens,"
            keys = self._step.setting
            if self._context_tokens:
                keys += " or rl.algorithm.max_context_tokens"
            holdings.require(what, needed, f"Lower {keys}, {TO_HOLD_LESS}")
        elif needed > holdings.available:
            tokens = self._size_batch(self.token_budget).tokens
            warn_once(
                f"A micro-batch of the full {tokens:,} tokens may not fit while training. "
                f"{ADVICE['training']}."
            )

    def list_sizes(self) -> list[tuple[str, int, str]]:
        """Returns the plan's lines: a name, bytes and a note."""
        policy = self._updates[0]
        batch = self._size_batch(self.token_budget)
        tokens = batch.tokens
        if self.activation_offload:
            tokens = min(tokens, self.activation_offload.token_threshold)
        activations = tokens * self.token_bytes + policy.head_bytes(batch.actions, self.kept_logits)
        checkpointed = ", checkpointed" if self.is_checkpointed else ""
        sequence = self._step.sequence_tokens
        model = self._holdings.policy.spec
        inputs = 0
        if self.activation_offload_bytes:
            inputs = sequence * len(model.layers) * model.hidden_size * self._holdings.number_bytes
        teacher_tokens, in_teacher = self._size_pass_with_context()
        return [
            ("gradients", self._holdings.gradients + self._whole_gradients, "while training"),
            ("whole layers", policy.optimizer.gathered_layers, "while training"),
            (
                "activations",
                activations,
                f"while training, for {tokens:,} tokens a micro-batch{checkpointed}",
            ),
            ("with offload", self.activation_offload_bytes, f"instead, for {sequence:,} tokens"),
            ("teacher pass", in_teacher, f"instead, for {teacher_tokens:,} tokens with contexts"),
            ("layer inputs", inputs, "in the host's memory"),
        ]

    @property
    def _updates(self) -> list[UpdateMemory]:
        teacher = None if self._rl.algorithm.divergence is None else self._teacher
        policy, *others = self._holdings.optimizers
        updates = [UpdateMemory(policy, self._options, teacher)]
        return updates + [UpdateMemory(optimizer, self._options) for optimizer in others]

    @property
    def _teacher(self) -> "TeacherMemory":
        from deepspeed_rl.memory.distillation import TeacherMemory

        holdings = self._holdings
        name = "reference" if self._rl.algorithm.teacher == "reference" else "teacher"
        shapes = holdings.shapes_by_name.get(name, holdings.policy)
        return TeacherMemory(shapes, holdings.sharding, self._is_teacher_packed)

    def _size_pass_with_context(self) -> tuple[int, int]:
        """Returns the tokens and the bytes of the largest pass of a teacher that has a context."""
        if not self._context_tokens:
            return 0, 0
        step = self._step
        sequence = step.sequence_tokens + self._context_tokens
        sequence = max(step.sequence_tokens, min(sequence, self._model_context))
        tokens = max(self.token_budget, sequence)
        if step.has_known_lengths:
            # Each sample may have a context of its own, and then shares little of its prompt.
            tokens = min(tokens, step.sequences * sequence)
        policy = self._updates[0]
        # Without a divergence, the pass comes before the update has any gradients.
        micro_batches = 1 if self._rl.algorithm.divergence is None else 2
        size = policy.count_teacher_pass(self._teacher, tokens, micro_batches)
        return tokens, size - policy.optimizer.resident

    def _find_peak(self, batch: BatchSize) -> int:
        return self._held + max(
            update.peak(batch) - update.optimizer.resident for update in self._updates
        )

    def _find_room(self) -> int:
        """Returns what is left for the activations that grow with a micro-batch's tokens."""
        holdings = self._holdings
        if self._on_gpu:
            most = self._rl.micro_batch_tokens or MOST_TOKENS["cuda"]
            without_tokens = self._size_batch(most)._replace(tokens=0, micro_batches=2)
            return (
                holdings.available
                - self._find_peak(without_tokens)
                - self._updates[0].mixer_bytes(most)
            )
        policy = self._updates[0]
        buffers = 2 * holdings.gradients + policy.head_bytes(0) + policy.optimizer.gathered_layers
        return holdings.available - sum(holdings.by_name.values()) - buffers

    def _size_batch(self, budget: int) -> BatchSize:
        """Returns the largest micro-batch under a budget, which a single sequence may exceed."""
        step = self._step
        tokens = max(budget, step.sequence_tokens)
        if not step.has_known_lengths:
            return BatchSize(tokens, tokens, min(tokens, step.sequences), micro_batches=2)
        is_one_batch = step.tokens <= budget and not self._holdings.deepspeed.micro_batch_size
        if self._context_tokens:
            # A teacher's contexts count against the budget too.
            is_one_batch &= step.sequences * (step.sequence_tokens + self._context_tokens) <= budget
        tokens = min(tokens, step.tokens)
        actions = min(tokens, step.sequences * step.new_tokens)
        replies = min(step.sequences, tokens // step.fewest_new_tokens)
        prompts = min(step.groups, tokens // step.prompt_tokens)
        # A sequence's last token is no input.
        tokens = min(tokens, step.tokens - step.sequences)
        return BatchSize(tokens, actions, replies + prompts, micro_batches=1 if is_one_batch else 2)

    def _count_fitting_tokens(self) -> int:
        return int(ACTIVATION_SHARE * self._room) // self.token_bytes

    @property
    def _max_batch_tokens(self) -> int:
        return max(self.token_budget, self._step.sequence_tokens)

    def _count_spare_bytes(self) -> int:
        """Returns what the largest micro-batch leaves of the activations' share of memory."""
        return int(ACTIVATION_SHARE * self._room) - self._max_batch_tokens * self.token_bytes

    def _count_kept_logits(self) -> int:
        if not self._rl.fast_paths.kept_logits:
            return 0
        spare = self._count_spare_bytes() - self._whole_gradients
        policy = self._updates[0]
        fitting = spare // policy.logit_bytes
        return max(0, min(policy.heads * self._max_batch_tokens, fitting))

    def _choose_checkpointing(self) -> bool:
        if self._rl.activation_checkpointing is not None:
            return self._rl.activation_checkpointing
        if "activation_checkpointing" in self._holdings.deepspeed.config:
            return True
        return self._holdings.policy.spec.can_checkpoint and self._needs_checkpointing()

    def _choose_activation_offload(self) -> ActivationOffload | None:
        can_checkpoint = self._holdings.policy.spec.can_checkpoint
        if not can_checkpoint or self._rl.activation_checkpointing is False:
            return None
        fitting = max(self.token_budget, self._count_fitting_tokens())
        if self._longest_sequence <= fitting:
            return None
        return ActivationOffload(fitting, math.ceil(self.token_budget / TILES_PER_BUDGET))

    def _needs_checkpointing(self) -> bool:
        step = self._step
        if not self._on_gpu:
            return step.sequence_tokens * self.token_bytes > self._room
        wanted = self._size_batch(
            self._rl.micro_batch_tokens or FEWEST_UNCHECKPOINTED_TOKENS
        ).tokens
        return self._count_fitting_tokens() < wanted

    def _choose_budget(self) -> int:
        if self._rl.micro_batch_tokens:
            return self._rl.micro_batch_tokens
        fitting = self._count_fitting_tokens()
        affordable = max(FEWEST_TOKENS, fitting - fitting % FEWEST_TOKENS)
        if not self._on_gpu:
            return min(self._usual_budget or MOST_TOKENS["cpu"], affordable)
        if self._usual_budget and self._usual_budget <= affordable:
            return self._usual_budget
        return self._step.trim_budget(min(MOST_TOKENS["cuda"], affordable))
