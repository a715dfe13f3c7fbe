"""The hybrid engine: continuous batching over a paged KV cache, on the training weights.

A step has three parts. The `Scheduler` chooses sequences and allocates their slots, the
`ModelRunner` queues their prefills and a burst of decode steps, and `_postprocess` appends the
sampled tokens to the requests.
"""

from collections.abc import Collection
from dataclasses import asdict, replace
from typing import TypeVar

import torch
from transformers import PreTrainedModel

from deepspeed_rl.config.fast_paths import FastPaths
from deepspeed_rl.kernels import fallbacks
from deepspeed_rl.kernels.fallbacks import NEEDED_BY_GRAPHS
from deepspeed_rl.kernels.selection import active_paths, set_paths
from deepspeed_rl.model.attention import PACKED_ATTENTION
from deepspeed_rl.model.forward import use_fp32_head
from deepspeed_rl.model.inference_model import InferenceModel
from deepspeed_rl.model.inspect.tracing import UnsupportedModel
from deepspeed_rl.model.inspect.verification import get_model_spec
from deepspeed_rl.model.spec import ModelSpec
from deepspeed_rl.rollout.base import MAX_EOS_IDS, Completion
from deepspeed_rl.rollout.hybrid import graphs
from deepspeed_rl.rollout.hybrid.decode import Burst
from deepspeed_rl.rollout.hybrid.kv_cache import KVCache
from deepspeed_rl.rollout.hybrid.model_runner import ModelRunner
from deepspeed_rl.rollout.hybrid.scheduler import Scheduler
from deepspeed_rl.rollout.hybrid.trial_requests import run_trial_requests
from deepspeed_rl.rollout.local import LocalEngine
from deepspeed_rl.self_test.decoding import find_broken_decoding_paths, measure_logprob_gap
from deepspeed_rl.self_test.kernels import list_engine_probes
from deepspeed_rl.self_test.probe import run_probes

T = TypeVar("T")


class HybridEngineRollout(LocalEngine):
    """The default engine.

    Building it raises `UnsupportedModel` if packed attention would change the model's logits.
    """

    name = "hybrid_engine"
    records_sampling_masks = True
    _attention = PACKED_ATTENTION

    # `_build_runner` sets these two. `_has_runner` is False before that, and after a shutdown.
    _scheduler: Scheduler
    _runner: ModelRunner
    _has_runner = False
    # This burst has been queued on the device, and not read yet.
    _inflight_burst: Burst | None = None
    # Once this is not 0, sliding-window layers keep only their window, in a ring buffer.
    _ring_size = 0
    # The self-test has turned these fast paths off.
    _disabled_paths: frozenset[str] = frozenset()
    # The self-test last ran with this device, dtype and ring size.
    _tested_setup: tuple[torch.device, torch.dtype, int] | None = None

    # One step.

    def _advance(self) -> None:
        burst = self._inflight_burst or self._launch_burst()
        self._inflight_burst = None
        if self._runner.decoder.overlaps_bursts:
            # The GPU gets its next burst first, so that it works while the host post-processes.
            self._inflight_burst = self._launch_burst()
        if burst is not None:
            self._postprocess(burst)

    def _launch_burst(self) -> Burst | None:
        """Schedules and runs a burst. Returns None if the one in flight finishes all sequences."""
        scheduled = self._scheduler.schedule(self._runner.decoder.burst_steps)
        if not scheduled.sequences:
            return None
        with self._inference_context():
            burst = self._runner.run(scheduled)
        self.stats["prefill_tokens"] += sum(len(chunk.token_ids) for chunk in scheduled.prefills)
        self.stats["decode_steps"] += burst.num_steps
        return burst

    def _postprocess(self, burst: Burst) -> None:
        """Waits for a burst, appends its tokens, and finishes the requests that they end."""
        outputs = burst.read()
        masks = burst.read_sampling_masks()
        running = self._scheduler.running
        recorder = self._runner.experts_recorder
        if recorder:
            num_slots = self._scheduler.radix_cache.high_water_mark
            recorder.commit_prefills(burst.num_prefill_passes, num_slots)
        for row, (sequence, token_ids, logprobs, routed_experts) in enumerate(outputs):
            if running.get(sequence.completion) is not sequence:
                # It has finished, or been preempted or interrupted, since the burst was queued.
                continue
            if recorder and routed_experts is not None:
                recorder.record_decode_steps(sequence, routed_experts)
            num_tokens = self._append_tokens(sequence.completion, token_ids, logprobs)
            if masks:
                masks.append(sequence.completion, row, num_tokens)
            if recorder:
                recorder.append_to_completion(sequence)

    # Requests.

    def _add_request(self, completion: Completion) -> None:
        if not self._ring_size:
            self._switch_to_rings_if_long(completion)
        self._scheduler.add(completion)

    def _switch_to_rings_if_long(self, completion: Completion) -> None:
        """Ring buffers wait for a long request: short ones gain more by sharing a prompt's KV."""
        max_length = len(completion.prompt_ids) + completion.sampling.max_new_tokens
        self._ring_size = self._spec.choose_ring_size(max_length)
        if self._ring_size:
            with self._inference_context():
                self._build_runner(self._get_model())
            self._run_self_test()
            self._acquire_memory()

    def _remove_request(self, completion: Completion) -> None:
        self._scheduler.remove(completion)
        if not self._scheduler.running:
            self._inflight_burst = None

    def _fail_requests(self, error: BaseException) -> None:
        # The radix tree may list KV that the failed step never wrote.
        cache = self._runner.cache
        self._scheduler.reset(cache.num_kv_slots, cache.num_state_slots)
        super()._fail_requests(error)

    # Memory.

    def _wake(self) -> None:
        super()._wake()
        self._run_self_test()
        self._acquire_memory()

    def _sleep(self) -> None:
        if self._has_runner:
            self._release_memory()
        super()._sleep()

    def _acquire_memory(self) -> None:
        """Refreshes the fused weights, and queues the unfinished requests on an empty cache."""
        cache = self._runner.cache
        self._runner.fused_projections.refresh()
        with self._inference_context():
            cache.wake()
        self._agree_on_cache_size(cache)
        self._scheduler.reset(cache.num_kv_slots, cache.num_state_slots, self._unfinished)

    def _release_memory(self) -> None:
        self._runner.fused_projections.release()
        self._release_cache()

    def _release_cache(self) -> None:
        self._scheduler.reset(num_kv_slots=0)
        self._inflight_burst = None
        self._runner.release_cache()

    # Building the runner.

    def _prepare_model(self, inference_model: InferenceModel) -> None:
        model = inference_model.model
        spec = get_model_spec(model)
        if not spec.can_decode:
            raise UnsupportedModel(spec.unsupported_reason)
        spec = self._verify_images(model, spec)
        self._spec = spec
        self.images = spec.vision.reader if spec.vision else None
        if self.config.fp32_head:
            use_fp32_head(model)
        mask_width = self.config.sampling_mask_width
        probes = list_engine_probes(model, spec, self.config.fp32_head, MAX_EOS_IDS, mask_width)
        run_probes(probes, inference_model.device)
        self._agree_on_fast_paths()
        self._kernel_paths = list(dict.fromkeys(probe.path for probe in probes))
        self._build_runner(model)

    def _verify_images(self, model: PreTrainedModel, spec: ModelSpec) -> ModelSpec:
        """Returns the spec with its `vision`, if the engine was given an image processor."""
        if not self._processor or spec.vision:
            return spec

        from deepspeed_rl.model.inspect.verification import verify_model_with_images
        from deepspeed_rl.multimodal.image_reader import ImageReader

        reader = ImageReader(self._processor, model.config.image_token_id)
        return verify_model_with_images(model, spec, reader)

    def _build_runner(self, model: PreTrainedModel) -> None:
        """Replaces the runner and the scheduler, using the fast paths that are active."""
        self._drop_runner()
        config = self.config
        wants_graphs = config.use_graph_capture and graphs.can_capture(model.device)
        wants_compile = wants_graphs if config.compile is None else config.compile
        required_paths = NEEDED_BY_GRAPHS & set(self._kernel_paths)
        kernels_allow_graphs = all(getattr(active_paths(), name) for name in required_paths)
        graphs_work = kernels_allow_graphs and "cuda_graphs" not in self._disabled_paths
        self._runner = ModelRunner(
            model,
            self._spec,
            config,
            context_length=self.limits.context,
            ring_size=self._ring_size,
            use_graphs=wants_graphs and graphs_work,
            use_compile=wants_compile and "compiled_decode" not in self._disabled_paths,
        )
        self._scheduler = Scheduler(config.max_batch_size, self._runner.experts_recorder)
        self._has_runner = True

    def _drop_runner(self) -> None:
        if self._has_runner:
            self._release_memory()
            self._has_runner = False
            del self._runner
            # The scheduler's recorder of experts would keep the model, and so its cache.
            self._scheduler = Scheduler(self.config.max_batch_size)
            self._collect_dropped_models()

    def _drop_model(self) -> None:
        super()._drop_model()
        self._drop_runner()

    # Tensor parallelism overrides the first two of these.

    def _all_gather(self, item: T) -> list[T]:
        """Returns the items of all ranks that decode together."""
        return [item]

    def _agree_on_cache_size(self, cache: KVCache) -> None:
        """Gives all ranks that decode together the same number of slots."""

    def _agree_on_fast_paths(self) -> None:
        """Keeps the fast paths that work on all ranks, so that they capture the same graphs."""
        paths_by_rank = [asdict(paths) for paths in self._all_gather(active_paths())]
        agreed = {}
        for name in paths_by_rank[0]:
            agreed[name] = all(paths[name] for paths in paths_by_rank)
        set_paths(FastPaths(**agreed))

    # The self-test.

    def _run_self_test(self) -> None:
        """Samples with the whole engine, and turns off the fast paths that give wrong results.

        The probes have tried each kernel alone. This tries them with the compiler and the graphs.
        """
        model = self._get_model()
        setup = (model.device, model.dtype, self._ring_size)
        is_eager_on_cpu = model.device.type == "cpu" and not self._runner.use_compile
        if setup == self._tested_setup or is_eager_on_cpu:
            return
        original_paths = self.fast_paths
        originally_disabled = self._disabled_paths

        def rebuild_without(names: Collection[str]) -> None:
            disabled = originally_disabled.union(names)
            if disabled == self._disabled_paths:
                return
            self._disabled_paths = disabled
            switches = {name: False for name in names if hasattr(original_paths, name)}
            self.fast_paths = replace(original_paths, **switches)
            with self._inference_context():
                self._build_runner(model)

        def measure_without(names: Collection[str]) -> float:
            rebuild_without(names)
            return self._measure_logprob_gap(model)

        suspects = self._list_used_fast_paths()
        with self._hide_requests():
            culprits = find_broken_decoding_paths(
                suspects, measure_without, model, self._all_gather
            )
        rebuild_without(culprits)
        self._release_cache()
        for name, cause in culprits.items():
            with self._inference_context():
                fallbacks.fall_back(name, cause)
        passed = set(self._list_used_fast_paths()) - fallbacks.failed.keys()
        fallbacks.passed.update(passed - {"fused_projections"})
        self._tested_setup = setup

    def _measure_logprob_gap(self, model: PreTrainedModel) -> float:
        """Returns the mean gap between the sampler's log-probabilities and a plain pass's."""
        sequences = []
        for seed in range(2):
            # Graphs must survive a flip, which frees the memory and takes it again. The weights
            # stay gathered here, so ZeRO-3 needs no other rank.
            self._release_memory()
            self._acquire_memory()
            sequences += run_trial_requests(self, self._runner.cache.num_kv_slots, seed)
        with self._inference_context():
            return measure_logprob_gap(model, self._spec, sequences)

    def _list_used_fast_paths(self) -> list[str]:
        """Returns the fast paths that decoding uses. Those that cost least to lose come first."""
        runner = self._runner
        is_used = {
            "overlapped_bursts": self._training_model.device.type == "cuda",
            "compiled_prefill": runner.use_compile and runner.cache.can_compile_prefill,
            "fused_projections": True,
            "compiled_decode": runner.use_compile,
            "cuda_graphs": runner.use_graphs,
        }
        names = [name for name in is_used if is_used[name]] + self._kernel_paths
        return [name for name in names if getattr(self.fast_paths, name, True)]
