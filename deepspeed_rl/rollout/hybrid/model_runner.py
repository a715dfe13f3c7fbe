"""The device's half of the hybrid engine: it runs what the scheduler has planned."""

from typing import TYPE_CHECKING

from transformers import PreTrainedModel

from deepspeed_rl.config.rollout import RolloutConfig
from deepspeed_rl.model import cpu_kernels
from deepspeed_rl.model.attention import PACKED_ATTENTION
from deepspeed_rl.model.forward import compile_layers, compile_norms_and_rotary
from deepspeed_rl.model.inference_model import replicate
from deepspeed_rl.model.layers.fused_linear import FusedProjections
from deepspeed_rl.model.patching import patch_model
from deepspeed_rl.model.spec import ModelSpec
from deepspeed_rl.rollout.hybrid.decode import Burst, Decoder
from deepspeed_rl.rollout.hybrid.kv_cache import KVCache
from deepspeed_rl.rollout.hybrid.prefill import run_prefills
from deepspeed_rl.rollout.hybrid.sequence import SchedulerOutput

if TYPE_CHECKING:
    from deepspeed_rl.rollout.hybrid.images import ImageEncoder
    from deepspeed_rl.rollout.hybrid.routed_experts import RoutedExpertsRecorder


class ModelRunner:
    """Holds a patched replica of the model, with its KV cache and its CUDA graphs."""

    def __init__(
        self,
        source_model: PreTrainedModel,
        spec: ModelSpec,
        config: RolloutConfig,
        *,
        context_length: int,
        ring_size: int,
        use_graphs: bool,
        use_compile: bool,
    ) -> None:
        """Builds the runner from the fast paths that are active.

        Args:
            source_model: The replica shares its weights. Its own modules stay as they are.
            spec: The verified description of the model.
            config: The engine's settings.
            context_length: The most tokens in one sequence.
            ring_size: If not 0, sliding-window layers keep only their window, in a ring buffer.
            use_graphs: Whether to capture the decode step as CUDA graphs.
            use_compile: Whether to compile the decoder layers.
        """
        self.use_graphs = use_graphs
        self.use_compile = use_compile
        self._config = config

        model = patch_model(replicate(source_model, PACKED_ATTENTION), spec)
        self._model = model
        if model.device.type == "cpu":
            cpu_kernels.patch_for_decoding(model)
        self.fused_projections = FusedProjections(model)
        if use_compile:
            compile_layers(model)
        # Only a graph's batches are padded. Others would compile once more for a single row.
        compiles_whole_step = use_compile and use_graphs
        if compiles_whole_step:
            compile_norms_and_rotary(model)

        self.experts_recorder: RoutedExpertsRecorder | None = None
        if config.routing_replay and spec.routers:
            from deepspeed_rl.rollout.hybrid import routed_experts

            self.experts_recorder = routed_experts.RoutedExpertsRecorder(model, spec)
        self._image_encoder: ImageEncoder | None = None
        if spec.vision:
            from deepspeed_rl.rollout.hybrid import images

            self._image_encoder = images.ImageEncoder(model, spec.vision)

        self.cache = KVCache(model, spec, config, ring_size)
        block_table_size = config.max_batch_size * min(context_length, self.cache.max_kv_slots)
        self.decoder = Decoder(
            model,
            block_table_size,
            use_graphs,
            config.new_tokens_per_chunk,
            self.experts_recorder,
            compiles_whole_step,
            config.sampling_mask_width,
        )

    def run(self, scheduled: SchedulerOutput) -> Burst:
        """Queues the prefills and then one burst of decode steps, without waiting for a GPU."""
        self.cache.map_slots(scheduled.num_kv_slots, scheduled.num_state_slots)
        run_prefills(
            self._model,
            self.cache,
            scheduled.prefills,
            self._config.prefill_tokens,
            self.experts_recorder,
            self._image_encoder,
        )
        if self._image_encoder:
            self._image_encoder.set_position_offsets(scheduled.sequences)
        return self.decoder.start(scheduled.sequences)

    def release_cache(self) -> None:
        """Frees the KV cache and the block table, and forgets the work in flight."""
        self.decoder.release()
        self.cache.release()
        if self.experts_recorder:
            self.experts_recorder.reset()
