"""The modules that DeepSpeed trains: the policy and the critic.

Both take token sequences, and return one result for each action. An action is a sampled token that
the loss applies to.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel

from deepspeed_rl.kernels.gather import gather_rows
from deepspeed_rl.kernels.logprobs import (
    CPU_CHUNK,
    Head,
    LogitTransform,
    compute_entropy,
    compute_head_logits,
    token_logprobs,
)
from deepspeed_rl.kernels.padding import upload
from deepspeed_rl.model import cpu_kernels
from deepspeed_rl.model.attention import PACKED_ATTENTION, choose_stock_attention
from deepspeed_rl.model.forward import (
    compute_hidden_states,
    compute_plain_logits,
    get_logit_transform,
    use_fp32_head,
)
from deepspeed_rl.model.inference_model import replicate
from deepspeed_rl.model.inspect.verification import attach_model_spec
from deepspeed_rl.model.layouts import Ints, PackedInputs, share_prefixes
from deepspeed_rl.model.patching import patch_model
from deepspeed_rl.model.spec import ModelSpec
from deepspeed_rl.types import PromptImage

if TYPE_CHECKING:
    from deepspeed_rl.kernels.masked_logprobs import TokenSets
    from deepspeed_rl.model.distillation import Distillation, TeacherOutput
    from deepspeed_rl.model.sampling_masks import BatchMasks
    from deepspeed_rl.model.whole_batch import WholeBatch, WholeBatchOutput

T = TypeVar("T")


class Row(NamedTuple):
    """One sequence of a micro-batch. The model reads all its tokens but the last."""

    tokens: Ints  # [length]
    action_mask: NDArray[np.bool_]  # [length]. The first token is never an action.
    temperature: float = 1.0  # The sampling temperature. Greedy samples are scored at 1.
    routed_experts: np.ndarray | None = None  # [length - 1, choices], for router replay
    images: Sequence[PromptImage] = ()
    sampling_masks: "TokenSets | None" = None  # The tokens that each action was sampled among.

    def compute_prefix_keys(self) -> Ints:
        """Returns the input ids, with hashes of their images and routed experts in the high bits.

        Two rows may share a prefix only as far as these keys are equal.
        """
        keys = self.tokens[:-1]
        if self.routed_experts is not None:
            from deepspeed_rl.model.layers.router_replay import add_routing_hashes

            keys = add_routing_hashes(keys, self.routed_experts)
        if self.images:
            from deepspeed_rl.model.image_embeddings import mix_in_image_hashes

            keys = mix_in_image_hashes(keys, self.images)
        return keys


class PolicyOutput(NamedTuple):
    """What the policy computes for each action of a micro-batch, row after row.

    The results are views of one tensor. ZeRO-3 runs a backward hook for each output tensor, and
    all ranks must run the same hooks, even though only some micro-batches replay their experts.
    """

    stacked: Tensor  # [2, actions]. It has 3 rows `with_entropy`, and 4 with router replay.
    is_masked: bool = False  # If True, a further, last row has `masked_logprobs`.

    @property
    def logprobs(self) -> Tensor:
        """[actions]: each action's log-probability, at the sampling temperature."""
        return self.stacked[0]

    @property
    def masked_logprobs(self) -> Tensor:
        """[actions]: the same, normalized over each action's sampling mask, if it has one."""
        return self.stacked[-1 if self.is_masked else 0]

    @property
    def entropy(self) -> Tensor:
        """[actions]: the entropy before each action, over the whole vocabulary."""
        return self.stacked[2 if len(self.stacked) - self.is_masked == 3 else 1]

    @property
    def is_top1(self) -> Tensor:
        """[actions]: 1 for the likeliest token, or else 0. `with_top1` gives it for `entropy`."""
        return self.stacked[1]

    @property
    def router_statistics(self) -> Tensor | None:
        """[2, actions]: see `compute_router_statistics`. None without router replay."""
        if len(self.stacked) < 4:
            return None
        return self.stacked[2:4]

    @property
    def balance_loss(self) -> Tensor | None:
        """[actions]: the routers' load-balancing loss. None without router replay."""
        if len(self.stacked) < 4:
            return None
        return self.stacked[3]


class DetailedOutput(NamedTuple):
    """Each property is [actions]. The first three are those of `PolicyOutput`."""

    stacked: Tensor

    @property
    def logprobs(self) -> Tensor:
        return self.stacked[0]

    @property
    def is_top1(self) -> Tensor:
        return self.stacked[1]

    @property
    def entropy(self) -> Tensor:
        return self.stacked[2]

    @property
    def mean_logits(self) -> Tensor:
        """The mean of the logits of all ids, which TRL logs in DPO."""
        return self.stacked[3]


class StudentOutput(NamedTuple):
    """The rows of a `PolicyOutput`, with two more that compare the policy with its teacher."""

    stacked: Tensor
    is_masked: bool = False

    @property
    def policy(self) -> PolicyOutput:
        return PolicyOutput(torch.cat((self.stacked[:2], self.stacked[4:])), self.is_masked)

    @property
    def divergence(self) -> Tensor:
        """[actions]: the divergence of the two models' distributions before each action."""
        return self.stacked[2]

    @property
    def reverse_kl(self) -> Tensor:
        """[actions]: KL(student || teacher), without a gradient."""
        return self.stacked[3].detach()


class CriticOutput(NamedTuple):
    """What the critic computes for each action of a micro-batch, row after row."""

    values: Tensor  # [actions]: the value of the state before each action


class _PackedRows(NamedTuple):
    inputs: PackedInputs
    token_indices: list[Ints]  # For each row, the indices of its tokens in the pass.
    state_indices: Ints  # For each action, the index of the token before it.


def _pad_rows(rows: Sequence[Row], device: torch.device) -> tuple[Tensor, Tensor]:
    """Pads rows for a model that cannot pack. No token attends to padding on the right.

    Returns:
        The input ids, [rows, length], and the flat index of the token before each action.
    """
    shape = (len(rows), max(len(row.tokens) for row in rows) - 1)
    input_ids = np.zeros(shape, np.int64)
    precedes_action = np.zeros(shape, np.bool_)
    for index, row in enumerate(rows):
        length = len(row.tokens) - 1
        input_ids[index, :length] = row.tokens[:-1]
        precedes_action[index, :length] = row.action_mask[1:]
    return upload(input_ids, device), upload(np.flatnonzero(precedes_action), device)


def _join_masks(rows: Sequence[Row]) -> "BatchMasks | None":
    """Either all rows of a micro-batch have sampling masks, or none has."""
    sets_by_row = [row.sampling_masks for row in rows if row.sampling_masks]
    if not sets_by_row:
        return None
    from deepspeed_rl.model.sampling_masks import BatchMasks

    return BatchMasks(sets_by_row)


class _LogProbHead(nn.Module):
    """Computes log-probabilities and entropies without holding all logits at once.

    It shares the parameters of the model's head, so that ZeRO-3 gathers them around its forward.
    """

    def __init__(self, head: nn.Linear, transform: LogitTransform, in_fp32: bool) -> None:
        super().__init__()
        self.weight = head.weight
        self.bias = head.bias
        self.transform = transform
        self.in_fp32 = in_fp32
        # The memory plan sets how many tokens' logits may be kept until the backward pass.
        self.kept_logit_rows = 0

    def forward(
        self,
        hidden: Tensor,
        targets: Tensor | None,
        temperature: float,
        with_top1: bool = False,
        with_entropy: bool = False,
        with_mean_logits: bool = False,
        apply: Callable[[Tensor, Head], T] | None = None,
    ) -> Tensor | T:
        """Without targets, it returns all the logits. The mean logits are a further row.

        With `apply`, it returns what that makes of the hidden states and the gathered head.
        """
        transform = self.transform._replace(temperature=temperature)
        if apply:
            head = Head(self.weight, self.bias, transform, self.in_fp32, self.kept_logit_rows)
            return apply(hidden, head)
        if targets is None:
            hidden = hidden.to(self.weight.dtype)
            return transform.apply(
                compute_head_logits(hidden, self.weight, self.bias, self.in_fp32)
            )
        scores = token_logprobs(
            hidden,
            self.weight,
            self.bias,
            targets,
            transform,
            self.in_fp32,
            self.kept_logit_rows,
            with_top1,
            with_entropy,
        )
        if not with_mean_logits:
            return scores
        return torch.cat((scores, self._compute_mean_logits(hidden, transform)[None]))

    @torch.no_grad()
    def _compute_mean_logits(self, hidden: Tensor, transform: LogitTransform) -> Tensor:
        if transform.softcap:
            chunks = hidden.to(self.weight.dtype).split(CPU_CHUNK)
            logits = (compute_head_logits(each, self.weight, self.bias, False) for each in chunks)
            return torch.cat([transform.apply(each).mean(1) for each in logits])
        # Without a cap the head is linear, so the mean of its rows gives the mean logit.
        means = hidden.float() @ self.weight.mean(0, dtype=torch.float32)
        return transform.apply(means if self.bias is None else means + self.bias.float().mean())


class ActionModel(nn.Module):
    """The base class of `Policy` and `Critic`.

    It runs a replica that shares only the parameters of the given model, so that model keeps its
    attention implementation, its mode and its hooks.
    """

    def __init__(self, model: PreTrainedModel, spec: ModelSpec) -> None:
        super().__init__()
        if spec.can_pack:
            self.model = patch_model(replicate(model, PACKED_ATTENTION), spec)
        else:
            self.model = replicate(model, choose_stock_attention(model))
        # A model that will train on a GPU may still be on the host.
        if not torch.cuda.is_available():
            cpu_kernels.patch_for_training(self.model)
        self.spec = spec
        attach_model_spec(self.model, spec)

    def train(self, mode: bool = True) -> "ActionModel":
        """Leaves the model in eval mode. With dropout it would differ from the one that sampled."""
        self.training = mode
        return self

    def _pack_rows(self, rows: Sequence[Row], device: torch.device) -> _PackedRows:
        inputs, token_indices = share_prefixes([row.compute_prefix_keys() for row in rows], device)
        indexed_rows = list(zip(rows, token_indices, strict=True))
        if self.spec.vision:
            from deepspeed_rl.model.image_embeddings import ImageSpan, merge_image_embeddings

            spans = [ImageSpan(row.images, indices, indices) for row, indices in indexed_rows]
            inputs = merge_image_embeddings(self.model, self.spec.vision, inputs, spans)
        state_indices = [indices[row.action_mask[1:]] for row, indices in indexed_rows]
        return _PackedRows(inputs, token_indices, np.concatenate(state_indices))


class Policy(ActionModel):
    """Computes the log-probability and the entropy of each action."""

    def __init__(self, model: PreTrainedModel, spec: ModelSpec, fp32_head: bool = False) -> None:
        super().__init__(model, spec)
        self._fp32_head = fp32_head
        if spec.can_pack:
            head = self.model.get_output_embeddings()
            self.head = _LogProbHead(head, get_logit_transform(model), fp32_head)
        elif fp32_head:
            use_fp32_head(self.model)

    def forward(
        self,
        rows: Sequence[Row],
        device: torch.device,
        expert_loads: Sequence[Tensor] | None = None,
        with_top1: bool = False,
        with_entropy: bool = False,
        whole_batch: "WholeBatch | None" = None,
        is_detailed: bool = False,
        is_teacher: bool = False,
        distillation: "Distillation | None" = None,
    ) -> "PolicyOutput | DetailedOutput | WholeBatchOutput | TeacherOutput | StudentOutput":
        """Scores the actions of a micro-batch.

        Args:
            rows: The sequences. They must all have the same temperature.
            device: The device to compute on.
            expert_loads: For each router, [experts]: the fraction of the step's choices that each
                expert received. Without them the load-balancing loss is 0.
            with_top1: If True, the result has `is_top1` instead of `entropy`.
            with_entropy: With `with_top1`, it then has both.
            whole_batch: If given, it replaces the other options. See `whole_batch.py`.
            is_detailed: If True, the result is a `DetailedOutput`, and no experts are replayed.
            is_teacher: If True, the pass stops before the head, and gives a `TeacherOutput`.
            distillation: If given, the result is a `StudentOutput`. See `distillation.py`.
        """
        if whole_batch is not None:
            from deepspeed_rl.model.whole_batch import score_whole_batch

            return score_whole_batch(self, rows, whole_batch, device)
        actions = np.concatenate([row.tokens[row.action_mask] for row in rows])
        (temperature,) = {float(row.temperature) if row.temperature > 0 else 1.0 for row in rows}
        if is_teacher:
            return self._run_as_teacher(rows, temperature, device)
        options = (True, True, True) if is_detailed else (with_top1, with_entropy, False)
        masks = _join_masks(rows)
        output_class: Callable[[Tensor], PolicyOutput | DetailedOutput | StudentOutput]
        output_class = partial(
            StudentOutput if distillation else PolicyOutput, is_masked=bool(masks)
        )
        if is_detailed:
            output_class = DetailedOutput
        if not self.spec.can_pack:
            logits = self._compute_padded_logits(rows, device)
            results = self._score_padded(logits, actions, temperature, device, *options)
            if distillation:
                divergences = distillation.compare_logits(logits, temperature, self._fp32_head)
                results = torch.cat((results, divergences))
            if masks:
                results = torch.cat(
                    (results, masks.score_logits(logits, actions, temperature)[None])
                )
            return output_class(results)

        packed = self._pack_rows(rows, device)
        is_replaying = self._prepare_router_replay(rows, packed)
        if distillation:
            hidden = compute_hidden_states(self.model, packed.inputs)
            results = distillation.compare_states(
                self.head, hidden, packed.state_indices, actions, temperature, masks
            )
        else:
            results = self._score_packed(packed, actions, temperature, device, masks, *options)
        if is_replaying:
            from deepspeed_rl.model.layers.router_replay import compute_router_statistics

            routers = list(self.spec.routers.values())
            statistics = compute_router_statistics(self.model, routers, expert_loads)
            statistics = statistics.index_select(1, upload(packed.state_indices, device))
            parts = (results[:-1], statistics, results[-1:]) if masks else (results, statistics)
            results = torch.cat(parts)
        return output_class(results)

    def _run_as_teacher(
        self, rows: Sequence[Row], temperature: float, device: torch.device
    ) -> "TeacherOutput":
        from deepspeed_rl.model.distillation import TeacherOutput

        if not self.spec.can_pack:
            return TeacherOutput.from_logits(self._compute_padded_logits(rows, device), temperature)
        packed = self._pack_rows(rows, device)
        self._prepare_router_replay(rows, packed)
        hidden = compute_hidden_states(self.model, packed.inputs)
        return TeacherOutput.from_states(self.head, hidden, packed.state_indices, temperature)

    def _score_packed(
        self,
        packed: _PackedRows,
        actions: Ints,
        temperature: float,
        device: torch.device,
        masks: "BatchMasks | None",
        with_top1: bool,
        with_entropy: bool,
        with_mean_logits: bool,
    ) -> Tensor:
        # Rows that share a prefix repeat pairs of a state and an action. Each is scored once.
        pairs = (packed.state_indices << 32) | actions
        if masks:
            pairs = masks.distinguish(pairs)
        _, unique, inverse = np.unique(pairs, return_index=True, return_inverse=True)
        hidden = compute_hidden_states(self.model, packed.inputs)
        hidden = gather_rows(hidden, upload(packed.state_indices[unique], device))
        targets = upload(actions[unique], device)
        if masks:
            score = partial(masks.score_states, targets=targets, indices=unique)
            results = self.head(hidden, None, temperature, apply=score)
        else:
            results = self.head(
                hidden, targets, temperature, with_top1, with_entropy, with_mean_logits
            )
        return results.index_select(1, upload(inverse, device))

    def _compute_padded_logits(self, rows: Sequence[Row], device: torch.device) -> Tensor:
        """Runs transformers' own forward, and returns [actions, vocab_size]."""
        input_ids, state_indices = _pad_rows(rows, device)
        logits = compute_plain_logits(self.model, input_ids)
        return logits.flatten(0, 1).index_select(0, state_indices)

    def _score_padded(
        self,
        logits: Tensor,
        actions: Ints,
        temperature: float,
        device: torch.device,
        with_top1: bool,
        with_entropy: bool,
        with_mean_logits: bool,
    ) -> Tensor:
        all_logprobs = (logits.float() / temperature).log_softmax(1)
        targets = upload(actions, device)
        logprobs = all_logprobs.gather(1, targets[:, None])[:, 0]
        results = [logprobs]
        if with_top1:
            results.append((logits.argmax(1) == targets).float())
        if with_entropy or not with_top1:
            results.append(compute_entropy(all_logprobs))
        if with_mean_logits:
            results.append(logits.detach().float().mean(1))
        return torch.stack(results)

    def _prepare_router_replay(self, rows: Sequence[Row], packed: _PackedRows) -> bool:
        """Gives the routers the experts that the rows were sampled with. Returns False if none."""
        routers = list(self.spec.routers.values())
        if not routers:
            return False
        from deepspeed_rl.model.layers.router_replay import (
            pack_routed_experts,
            set_replayed_experts,
        )

        routed_experts = pack_routed_experts(
            [row.routed_experts for row in rows], packed.token_indices, packed.inputs.tokens
        )
        set_replayed_experts(self.model, routers, routed_experts)
        return routed_experts is not None


class Critic(ActionModel):
    """Computes the value of the state before each action. All values start at 0."""

    def __init__(self, model: PreTrainedModel, spec: ModelSpec) -> None:
        super().__init__(model, spec)
        hidden_size = self.model.get_output_embeddings().in_features
        self.model = self.model.base_model
        self.head = nn.Linear(hidden_size, 1, device=model.device, dtype=model.dtype)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, rows: Sequence[Row], device: torch.device) -> CriticOutput:
        if self.spec.can_pack:
            packed = self._pack_rows(rows, device)
            hidden = compute_hidden_states(self.model, packed.inputs)
            state_indices = upload(packed.state_indices, device)
        else:
            input_ids, state_indices = _pad_rows(rows, device)
            attention_mask = torch.ones_like(input_ids)
            output = self.model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False)
            hidden = output[0].flatten(0, 1)
        states = gather_rows(hidden, state_indices).to(self.head.weight.dtype)
        return CriticOutput(self.head(states).float()[:, 0])
