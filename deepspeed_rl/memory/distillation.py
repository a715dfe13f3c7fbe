"""What a teacher adds to the policy's update, where the two are compared on their logits."""

from deepspeed_rl.memory.optimizer import Sharding, count_gathered_bytes
from deepspeed_rl.memory.shapes import ModelShapes

# The teacher's states are held as it has returned them, and in the order of the policy's actions.
STATE_COPIES = 2
# These tensors of the model's width outlive a layer: the embeddings, and the layer's input.
OUTER_STREAMS = 2
# A teacher that cannot pack has the logits of all its tokens, and two selections of them.
LOGIT_COPIES = 3


class TeacherMemory:
    """In bytes. The teacher's pass keeps no activations, and ends before the policy's begins."""

    def __init__(self, shapes: ModelShapes, sharding: Sharding, is_packed: bool) -> None:
        self._shapes = shapes
        self._sharding = sharding
        self._size = sharding.weight_bytes
        self._is_packed = is_packed

    @property
    def kept_token_bytes(self) -> int:
        """What is held for one token until the backward pass has left the policy's head."""
        spec = self._shapes.spec
        if self._is_packed:
            return STATE_COPIES * spec.hidden_size * self._size
        return LOGIT_COPIES * spec.vocab_size * self._size

    @property
    def gathered_head(self) -> int:
        """Under ZeRO-3, the whole head is held for as long as the states."""
        return self._shapes.head_weights * self._size if self._sharding.gathers_weights else 0

    @property
    def pass_token_bytes(self) -> int:
        """The activations of one token in the teacher's largest layer."""
        layer = max(each.compiled for each in self._shapes.activations)
        in_layer = (layer + OUTER_STREAMS * self._shapes.spec.hidden_size) * self._size
        return max(in_layer, self.kept_token_bytes)

    def pass_bytes(self, tokens: int, has_delta_kernels: bool) -> int:
        """Returns the most that the teacher's own pass holds."""
        mixer = self._shapes.mixer_bytes(tokens, self._size, has_delta_kernels)
        gathered = count_gathered_bytes(self._shapes, self._sharding)
        return tokens * self.pass_token_bytes + mixer + gathered
