"""What an update holds beside the weights and the optimizer's states."""

from typing import TYPE_CHECKING, NamedTuple

from deepspeed_rl.config.fast_paths import FastPaths
from deepspeed_rl.kernels.logprobs import CPU_CHUNK, GPU_CHUNK
from deepspeed_rl.memory.optimizer import OptimizerMemory
from deepspeed_rl.memory.shapes import FP32
from deepspeed_rl.model.layers.activation_offload import ActivationOffload

if TYPE_CHECKING:
    from deepspeed_rl.memory.distillation import TeacherMemory

# These count tensors of the model's width. With activation offload, a layer also holds its outputs
# and their gradients.
OFFLOAD_STREAMS = 6
# Outside the layers they are the embedding's output, the last norm in fp32 and the head's input.
OUTER_STREAMS = 10
# Without our kernel, each logit has copies in fp32, their softmax and the gradients.
PLAIN_LOGIT_BYTES = 20
# With sampling masks, PyTorch's code also has a flag and a masked copy in fp32 for each logit.
PLAIN_MASK_BYTES = 5
# An action keeps its mask's ids and its bans in int64. A chunk has three more copies of the ids.
MASK_ID_BYTES = 8
MASK_BANS = 8
# A row adds up to two nodes to the prefix tree. Each has a state, and as much for its last chunk.
STATES_PER_ROW = 4


class PassOptions(NamedTuple):
    """How the forward and backward passes run."""

    number_bytes: int
    on_gpu: bool
    is_compiled: bool
    has_fp32_head: bool
    paths: FastPaths
    is_checkpointed: bool = False
    is_packed: bool = True
    mask_width: int = 0  # The most ids of an action's sampling mask, or 0 without masks.


class BatchSize(NamedTuple):
    """The largest micro-batch of an update."""

    tokens: int
    actions: int
    rows: int
    micro_batches: int  # in the update; all that matters is whether there are several
    kept_logits: int = 0
    activation_offload: ActivationOffload | None = None


class UpdateMemory:
    """In bytes, for one model that is trained."""

    def __init__(
        self,
        optimizer: OptimizerMemory,
        options: PassOptions,
        teacher: "TeacherMemory | None" = None,
    ) -> None:
        """`teacher` is given if the loss has a divergence from it."""
        self._teacher = teacher
        self.optimizer = optimizer
        self.options = options
        self._shapes = optimizer.shapes
        self._model = optimizer.shapes.spec
        self._size = options.number_bytes

    @property
    def logit_bytes(self) -> int:
        """The bytes of one token's logits."""
        return self._model.vocab_size * (FP32 if self.options.has_fp32_head else self._size)

    @property
    def token_bytes(self) -> int:
        """The activations of one token, while the backward pass is in the last layer."""
        size = self._kept_bytes + self._working_bytes
        if self._teacher:
            return max(size + self._teacher.kept_token_bytes, self._teacher.pass_token_bytes)
        return size

    @property
    def heads(self) -> int:
        """The number of models whose logits the loss computes."""
        return 2 if self._teacher else 1

    def head_bytes(self, actions: int, kept_logits: int = 0) -> int:
        """Returns the logits that are held at once. `kept_logits` counts each model's rows."""
        if not self.options.on_gpu:  # PyTorch's code works on a copy in fp32
            return (
                self.heads * CPU_CHUNK * self._model.vocab_size * (FP32 + self._size)
                + kept_logits * self.logit_bytes
                + self._mask_bytes(actions, CPU_CHUNK)
            )
        size = min(self.heads * actions, kept_logits + GPU_CHUNK) * self.logit_bytes
        if not self.options.paths.logprobs:
            size += min(actions, GPU_CHUNK) * self._model.vocab_size * PLAIN_LOGIT_BYTES
        # A chunk's gradient is rounded to the weights' dtype. A teacher's logits leave room for it.
        if self.options.has_fp32_head and not self._teacher:
            size += min(actions, GPU_CHUNK) * self._model.vocab_size * self._size
        return size + self._mask_bytes(actions, min(actions, GPU_CHUNK))

    def _mask_bytes(self, actions: int, chunk: int) -> int:
        """Returns what sampling masks add to the head, which takes `chunk` actions at a time."""
        options = self.options
        if not options.mask_width:
            return 0
        ids = (actions + 3 * chunk) * (options.mask_width + MASK_BANS) * MASK_ID_BYTES
        logits = chunk * self._model.vocab_size
        if options.on_gpu and options.paths.logprobs:
            return ids + logits // 8  # The kernels read one bit for each logit.
        return ids + logits * (PLAIN_MASK_BYTES + FP32)

    def mixer_bytes(self, tokens: int) -> int:
        return self._shapes.mixer_bytes(tokens, self._size, self._has_delta_kernels)

    def activation_offload_bytes(self, tokens: int, tile: int) -> int:
        """Returns the activations of one layer without its MLP, and of one tile of the MLP."""
        layers = self._model.layers
        untiled = max(layer.untiled_activations for layer in layers)
        by_token = untiled + OFFLOAD_STREAMS * self._model.hidden_size
        if self.options.on_gpu:
            by_token += untiled  # These are their gradients.
        return (tokens * by_token + tile * max(layer.activations for layer in layers)) * self._size

    def peak(self, batch: BatchSize) -> int:
        """Returns a GPU's peak: at the head, in the layers, at a reduction or in the optimizer."""
        optimizer = self.optimizer
        kept, working = self._split_activations(batch)
        head_gradient = 0
        if optimizer.trains_all:
            # A tied head's gradient waits for the embedding's.
            head_gradient = self._shapes.head_weights * self._size
            working += self._shapes.largest_layer * self._size
        resident_bucket = optimizer.bucket if optimizer.resident else 0
        sums = optimizer.sum_bytes(batch.micro_batches)

        at_head = (
            sums
            + resident_bucket
            + kept
            + head_gradient
            + self.head_bytes(batch.actions, batch.kept_logits)
        )
        in_teacher = 0
        if self._teacher:
            at_head += batch.actions * self._teacher.kept_token_bytes + self._teacher.gathered_head
            in_teacher = self.count_teacher_pass(self._teacher, batch.tokens, batch.micro_batches)
        if self._teacher and self.options.mask_width:
            # The divergence and the masks each apply the head, and each has a gradient for it.
            at_head += head_gradient
        in_layers = sums + optimizer.bucket + kept + head_gradient + working
        share = optimizer.share_left_at_reduction
        at_reduction = (
            optimizer.reduction_bytes(batch.micro_batches) + optimizer.bucket + head_gradient
        )
        at_reduction += max(int(share * kept) + working if share else 0, head_gradient)
        backward = max(at_head, in_layers, at_reduction) + optimizer.gathered_layers
        return max(backward, in_teacher, optimizer.step_bytes + resident_bucket)

    def count_divergence_pass(self, tokens: int) -> int:
        """Returns the peak in a micro-batch of both models, without gradients."""
        assert self._teacher
        kept = tokens * self._teacher.kept_token_bytes + self._teacher.gathered_head
        in_layer = tokens * self._working_bytes + self.mixer_bytes(tokens)
        in_policy = kept + max(in_layer, self.head_bytes(tokens)) + self.optimizer.gathered_layers
        return max(in_policy, self._teacher.pass_bytes(tokens, self._has_delta_kernels))

    def count_teacher_pass(self, teacher: "TeacherMemory", tokens: int, micro_batches: int) -> int:
        """Returns the peak in a teacher's pass before the last of an update's micro-batches."""
        optimizer = self.optimizer
        resident_bucket = optimizer.bucket if optimizer.resident else 0
        teacher_pass = teacher.pass_bytes(tokens, self._has_delta_kernels)
        return optimizer.sum_bytes(micro_batches) + resident_bucket + teacher_pass

    def _split_activations(self, batch: BatchSize) -> tuple[int, int]:
        """Returns what the forward pass has kept, and what one layer's backward pass adds."""
        mixer = self.mixer_bytes(batch.tokens)
        if batch.activation_offload:
            outside = batch.tokens * OUTER_STREAMS * self._model.hidden_size * self._size
            tile = batch.activation_offload.tile_tokens
            return outside, self.activation_offload_bytes(batch.tokens, tile) + mixer
        # Each row starts from recurrent states.
        states = batch.rows * self._model.cache_bytes(self._size)[1]
        mixers = self._model.mixers.values()
        if self._has_delta_kernels and any(each.trains_on_prefix_tree for each in mixers):
            # The kernels hold those of one layer at a time.
            states = STATES_PER_ROW * states // len(mixers)
        return batch.tokens * self._kept_bytes + states, batch.tokens * self._working_bytes + mixer

    @property
    def _has_delta_kernels(self) -> bool:
        options = self.options
        return options.on_gpu and options.is_packed and options.paths.gated_delta_chunks

    @property
    def _layer_sizes(self) -> list[int]:
        options = self.options
        if not options.on_gpu:
            return [layer.activations for layer in self._model.layers]
        is_compiled = options.is_compiled and options.is_packed
        sizes = [
            layer.compiled if is_compiled else layer.eager for layer in self._shapes.activations
        ]
        if not options.paths.varlen_attention:
            # PyTorch's attention keeps copies of shared keys and values, up to the queries' size.
            for index, layer in enumerate(self._model.layers):
                sizes[index] += sum(
                    2 * shape.heads * shape.head_dim for shape in layer.attention.values()
                )
        return sizes

    @property
    def _kept_bytes(self) -> int:
        sizes = self._layer_sizes
        numbers = (
            len(sizes) * self._model.hidden_size if self.options.is_checkpointed else sum(sizes)
        )
        if not self.options.on_gpu:
            return numbers * self._size
        logits = 0 if self.options.is_packed else self._model.vocab_size * PLAIN_LOGIT_BYTES
        return (numbers + OUTER_STREAMS * self._model.hidden_size) * self._size + logits

    @property
    def _working_bytes(self) -> int:
        """A layer's gradients are as large as its activations, which checkpointing recomputes."""
        copies = 2 if self.options.on_gpu and self.options.is_checkpointed else 1
        return copies * max(self._layer_sizes) * self._size
