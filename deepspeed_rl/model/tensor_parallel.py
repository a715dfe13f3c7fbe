"""Shards a model over a tensor-parallel group for decoding, by the TP plan in its config."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel

from deepspeed_rl.distributed import zero
from deepspeed_rl.model.inference_model import WeightSlice
from deepspeed_rl.model.layers.moe import ExpertShard, set_expert_shard
from deepspeed_rl.model.spec import AttentionShape, ModelSpec
from deepspeed_rl.model.structure import find_fused_experts

# These are the styles of transformers' TP plans. Between a column-parallel layer and a
# row-parallel one, a rank has only its own features.
COLWISE = "colwise"
ROWWISE = "rowwise"
# A layer of these styles takes full inputs and returns full outputs.
COLWISE_GATHER_OUTPUT = "colwise_gather_output"
ROWWISE_SPLIT_INPUT = "rowwise_split_input"
EMBEDDING_ROWWISE = "embedding_rowwise"
REPLICATED_STYLES = ("replicated_with_grad_allreduce", "mla_kv_a_proj", "keep_full_weight")
SUPPORTED_STYLES = {
    COLWISE,
    ROWWISE,
    COLWISE_GATHER_OUTPUT,
    ROWWISE_SPLIT_INPUT,
    EMBEDDING_ROWWISE,
    *REPLICATED_STYLES,
}

# The weight of a linear layer is [output features, input features].
OUTPUT_DIM = 0
INPUT_DIM = 1

# This holds this rank's TP group of each size, because a custom operation cannot take a group.
TP_GROUPS: dict[int, dist.ProcessGroup] = {}


@torch.library.custom_op("deepspeed_rl::all_reduce", mutates_args=())
def all_reduce(x: Tensor, size: int) -> Tensor:
    """Returns the sum of `x` over the TP group of `size` ranks."""
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=TP_GROUPS[size])
    return total


@torch.library.custom_op("deepspeed_rl::all_gather", mutates_args=())
def all_gather(x: Tensor, size: int) -> Tensor:
    """Returns each rank's `x`, as [size, *x.shape], from the TP group of `size` ranks."""
    gathered = x.new_empty(size, *x.shape)
    dist.all_gather_into_tensor(gathered.view(-1), x.contiguous().view(-1), TP_GROUPS[size])
    return gathered


all_reduce.register_fake(lambda x, _: x.new_empty(x.shape))
all_gather.register_fake(lambda x, size: x.new_empty(size, *x.shape))


class Shard(NamedTuple):
    """One of `shard_count` equal parts of a dimension of `full_size` rows or features.

    If those do not divide, the last parts overlap the ones before them.
    """

    shard_index: int
    shard_count: int
    full_size: int

    @property
    def size(self) -> int:
        return -(-self.full_size // self.shard_count)

    def get_start(self, shard_index: int) -> int:
        return min(shard_index * self.size, self.full_size - self.size)

    def to_slice(self, dim: int) -> WeightSlice:
        return WeightSlice(dim, self.get_start(self.shard_index), self.size)


class _ParallelLayer(nn.Module):
    """Declares the state of a layer that `add_collectives` has made parallel.

    Attributes:
        tp_shard: The part of the weight that this rank has.
        bias_after_reduce: The bias of a row-parallel layer, which must be added only once.
    """

    tp_shard: Shard
    bias_after_reduce: nn.Parameter | None


_LocalForward = Callable[[nn.Module, Tensor], Tensor]
# A parallel forward wraps the forward of the layer's own class in collectives.
_ParallelForward = Callable[[_ParallelLayer, _LocalForward, Tensor], Tensor]


def _forward_rowwise(layer: _ParallelLayer, forward: _LocalForward, x: Tensor) -> Tensor:
    output = all_reduce(forward(layer, x), layer.tp_shard.shard_count)
    if layer.bias_after_reduce is None:
        return output
    return output + layer.bias_after_reduce


def _forward_split_input(layer: _ParallelLayer, forward: _LocalForward, x: Tensor) -> Tensor:
    local_input = layer.tp_shard.to_slice(-1).select(x)
    return _forward_rowwise(layer, forward, local_input)


def _forward_gather_output(layer: _ParallelLayer, forward: _LocalForward, x: Tensor) -> Tensor:
    shard = layer.tp_shard
    outputs = all_gather(forward(layer, x), shard.shard_count)
    parts = []
    for index in range(shard.shard_count):
        overlap = index * shard.size - shard.get_start(index)
        parts.append(outputs[index, ..., overlap:])
    return torch.cat(parts, -1)


def _forward_embedding(layer: _ParallelLayer, forward: _LocalForward, ids: Tensor) -> Tensor:
    shard = layer.tp_shard
    is_local = ids // shard.size == shard.shard_index
    # Another rank's token looks up row 0, and its embedding is then set to zero.
    local_ids = (ids - shard.get_start(shard.shard_index)) * is_local
    embeddings = forward(layer, local_ids) * is_local[..., None]
    return all_reduce(embeddings, shard.shard_count)


@functools.cache
def _make_parallel_class(layer_class: Any, parallel_forward: _ParallelForward) -> type[nn.Module]:
    """Returns a subclass, because a copy of the model keeps a layer's class but not its hooks."""

    def forward(self: _ParallelLayer, x: Tensor) -> Tensor:
        return parallel_forward(self, layer_class.forward, x)

    return type(layer_class.__name__, (layer_class,), {"forward": forward})


def _get_base_layer(module: nn.Module) -> Any:
    """Returns the layer inside peft's wrappers, or the module itself."""
    while hasattr(module, "base_layer"):
        module = module.get_submodule("base_layer")
    return module


class _ShardedLayer(NamedTuple):
    shard: Shard
    # A column-parallel layer has None, because it needs no collective.
    parallel_forward: _ParallelForward | None


class TensorParallelPlan:
    """One rank's part of a model. Whatever has no plan, or does not divide, stays replicated.

    Attributes:
        slices: The slice that this rank has of each sharded parameter of the model.
    """

    def __init__(self, model: PreTrainedModel, spec: ModelSpec, tp_rank: int, tp_size: int) -> None:
        self.slices: dict[Tensor, WeightSlice] = {}
        self._tp_rank = tp_rank
        self._tp_size = tp_size
        self._names = {module: name for name, module in model.named_modules()}
        # The next three know a module by its name, which is the same in a copy of the model.
        self._sharded_layers: dict[str, _ShardedLayer] = {}
        self._sharded_experts: list[str] = []
        self._local_kv_heads: dict[str, int] = {}

        for block, styles in _find_styles_by_block(model).items():
            if not set(styles.values()) <= SUPPORTED_STYLES:
                continue
            self._plan_paired_layers(block, styles, spec)
            for module, style in styles.items():
                self._plan_standalone_layer(_get_base_layer(module), style)
        for name, experts in find_fused_experts(model).items():
            self._plan_experts(name, _get_base_layer(experts))

    def add_collectives(self, model: PreTrainedModel) -> PreTrainedModel:
        """Adds the collectives, in place, to a copy of the model that holds `slices`."""
        for name, (shard, parallel_forward) in self._sharded_layers.items():
            layer = model.get_submodule(name)
            base_layer = _get_base_layer(layer)
            if isinstance(base_layer, nn.Linear):
                base_layer.out_features, base_layer.in_features = base_layer.weight.shape
            if parallel_forward in (_forward_rowwise, _forward_split_input):
                layer.register_parameter("bias_after_reduce", base_layer.bias)
                base_layer.bias = None
            if parallel_forward is _forward_embedding:
                layer.padding_idx = None
            if parallel_forward:
                layer.__class__ = _make_parallel_class(layer.__class__, parallel_forward)
                layer.tp_shard = shard
        for name in self._sharded_experts:
            experts = model.get_submodule(name)
            sum_over_ranks = functools.partial(all_reduce, size=self._tp_size)
            set_expert_shard(experts, ExpertShard(self._tp_rank, sum_over_ranks))
        return model

    def shard_spec(self, spec: ModelSpec) -> ModelSpec:
        """Returns the spec with the numbers of heads that one rank has."""
        layers = []
        for layer in spec.layers:
            attention = {
                name: self._shard_heads(name, shape) for name, shape in layer.attention.items()
            }
            layer = layer._replace(attention=attention)
            if spec.attention:
                layer = layer._replace(kv_numel=sum(shape.kv_numel for shape in attention.values()))
            layers.append(layer)
        return spec._replace(layers=layers)

    def _shard_heads(self, name: str, shape: AttentionShape) -> AttentionShape:
        if name not in self._local_kv_heads:
            return shape
        local_heads = shape.heads // self._tp_size
        return shape._replace(heads=local_heads, kv_heads=self._local_kv_heads[name])

    def _make_shard(self, full_size: int) -> Shard:
        return Shard(self._tp_rank, self._tp_size, full_size)

    def _plan_paired_layers(
        self, block: nn.Module, styles: dict[nn.Module, str], spec: ModelSpec
    ) -> None:
        """Shards all column-parallel and row-parallel layers of a block, or none of them."""
        features: dict[nn.Module, int] = {}
        for module, style in styles.items():
            if style not in (COLWISE, ROWWISE):
                continue
            linear = _get_base_layer(module)
            if not isinstance(linear, nn.Linear):
                return
            dim = OUTPUT_DIM if style == COLWISE else INPUT_DIM
            features[module] = zero.get_full_shape(linear.weight)[dim]
        if not features:
            return

        block_name = self._names[block]
        attention = spec.attention.get(block_name)
        if attention:
            if not self._can_shard_heads(attention):
                return
            self._local_kv_heads[block_name] = max(1, attention.kv_heads // self._tp_size)
        elif any(count % self._tp_size for count in features.values()):
            return

        for module, count in features.items():
            shard = self._shard_features(count, attention)
            # Of an adapter's two matrices, only one has the dimension that is sharded.
            if styles[module] == COLWISE:
                dim = OUTPUT_DIM
                adapter_layers = getattr(module, "lora_B", {})
                parallel_forward = None
            else:
                dim = INPUT_DIM
                adapter_layers = getattr(module, "lora_A", {})
                parallel_forward = _forward_rowwise
            for linear in _get_base_layer(module), *adapter_layers.values():
                self._slice_linear(linear, shard, dim)
            self._sharded_layers[self._names[module]] = _ShardedLayer(shard, parallel_forward)

    def _can_shard_heads(self, attention: AttentionShape) -> bool:
        if attention.heads % self._tp_size:
            return False
        return attention.kv_heads % self._tp_size == 0 or self._tp_size % attention.kv_heads == 0

    def _shard_features(self, count: int, attention: AttentionShape | None) -> Shard:
        """With fewer KV heads than ranks, several ranks hold the same KV head."""
        if attention and attention.kv_heads < self._tp_size:
            features_per_kv_head = count // attention.kv_heads
            if features_per_kv_head in (attention.head_dim, attention.value_dim):
                kv_head = self._tp_rank * attention.kv_heads // self._tp_size
                return Shard(kv_head, attention.kv_heads, count)
        return self._make_shard(count)

    def _plan_standalone_layer(self, layer: nn.Module, style: str) -> None:
        """Shards a layer whose inputs and outputs are the same on all ranks."""
        if style == EMBEDDING_ROWWISE and isinstance(layer, nn.Embedding):
            shard = self._make_shard(zero.get_full_shape(layer.weight)[0])
            self.slices[layer.weight] = shard.to_slice(0)
            self._sharded_layers[self._names[layer]] = _ShardedLayer(shard, _forward_embedding)
        elif style == COLWISE_GATHER_OUTPUT and isinstance(layer, nn.Linear):
            shard = self._make_shard(zero.get_full_shape(layer.weight)[OUTPUT_DIM])
            self._slice_linear(layer, shard, OUTPUT_DIM)
            self._sharded_layers[self._names[layer]] = _ShardedLayer(shard, _forward_gather_output)
        elif style == ROWWISE_SPLIT_INPUT and isinstance(layer, nn.Linear):
            shard = self._make_shard(zero.get_full_shape(layer.weight)[INPUT_DIM])
            # Overlapping shards would count some input features twice.
            if shard.full_size % shard.shard_count:
                return
            self._slice_linear(layer, shard, INPUT_DIM)
            self._sharded_layers[self._names[layer]] = _ShardedLayer(shard, _forward_split_input)

    def _slice_linear(self, linear: nn.Linear, shard: Shard, dim: int) -> None:
        self.slices[linear.weight] = shard.to_slice(dim)
        if dim == OUTPUT_DIM and linear.bias is not None:
            self.slices[linear.bias] = shard.to_slice(0)

    def _plan_experts(self, name: str, experts: nn.Module) -> None:
        """Gives each rank some whole experts, if their number divides."""
        expert_count = zero.get_full_shape(experts.get_parameter("down_proj"))[0]
        if expert_count % self._tp_size:
            return
        local_experts = self._make_shard(expert_count).to_slice(0)
        for parameter in experts.parameters():
            full_shape = zero.get_full_shape(parameter)
            if len(full_shape) > 1 and full_shape[0] == expert_count:
                self.slices[parameter] = local_experts
        self._sharded_experts.append(name)


def _find_styles_by_block(model: PreTrainedModel) -> dict[nn.Module, dict[nn.Module, str]]:
    """Returns the style of each layer in the TP plan, grouped by the layer's parent module."""
    decoder = model.get_decoder()
    tp_plan = decoder.config.base_model_tp_plan or {}
    styles_by_block: dict[nn.Module, dict[nn.Module, str]] = defaultdict(dict)
    for name, module in decoder.named_modules():
        pattern = re.sub(r"\.\d+\b", ".*", name)
        style = tp_plan.get(pattern)
        if style:
            parent = decoder.get_submodule(name.rpartition(".")[0])
            styles_by_block[parent][module] = style
    styles_by_block[model][model.get_input_embeddings()] = EMBEDDING_ROWWISE
    styles_by_block[model][model.get_output_embeddings()] = COLWISE_GATHER_OUTPUT
    return styles_by_block
