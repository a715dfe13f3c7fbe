"""An estimate of a rank's memory, made before any weights are loaded, and what to say when memory runs out."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from ..errors import InputError, first_line, warn_once
from ..kernels.logprobs import CPU_CHUNK, GPU_CHUNK
from ..model.arena import free_bytes, ranks_on_this_machine
from ..model.forward import decoder_layers
from ..model.loading import load_config
from ..model.merging import COPIED_SHARE
from ..model.twin import language_model
from ..rollout.kv_cache import CPU_LIMIT, CPU_SHARE, GPU_SHARE
from .deepspeed_config import dtype_of, offloads
from .job import Job

GIB = 2**30
MOST_TOKENS = {"cuda": 10240, "cpu": 2048}  # in a micro-batch, by default
FEWEST_TOKENS = 256
ACTIVATION_SHARE = 0.7  # of what is left; the rest is for fragmentation and the estimate's error
TO_HOLD_LESS = "use more ranks with zero_optimization.stage 3, set zero_optimization.offload_optimizer, or set rl.lora"
ADVICE = {
    "loading": f"Choose a smaller model, {TO_HOLD_LESS}",
    "decoding": "Lower rl.rollout.kv_cache_tokens, rl.rollout.max_batch_size or rl.rollout.prefill_tokens",
    "training": "Lower rl.micro_batch_tokens, set rl.activation_checkpointing, or lower rl.sampling.max_new_tokens",
}


class OutOfMemory(InputError, torch.OutOfMemoryError):
    pass


@contextmanager
def explaining(phase: str, budget: int | None = None) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        is_memory = isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
        if not is_memory or isinstance(error, OutOfMemory):
            raise
        detail = f" A micro-batch had up to {budget:,} tokens." if budget else ""
        raise OutOfMemory(f"Out of memory while {phase}. {ADVICE[phase]}.{detail} {first_line(error):.300}") from error


@contextmanager
def allocator_limit(device: torch.device, size: int) -> Iterator[None]:
    before = torch.cuda.get_per_process_memory_fraction(device)
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.get_device_properties(device).total_memory, device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before, device)


class Shape(NamedTuple):
    """Counts of numbers, not of bytes."""

    weights: int
    trained: int  # without rl.lora
    adapter: int  # for each unit of LoRA's rank
    layers: int
    layer_input: int  # for each token, as are the next two
    layer_activations: int
    kv: int
    vocabulary: int
    can_checkpoint: bool


def shape_of(source: Any) -> Shape:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(load_config(source)) if isinstance(source, str) else source
    model = language_model(model)
    config, head = model.config.get_text_config(), model.get_output_embeddings()

    def size(*names: str, default: int) -> int:
        return next((n for name in names if isinstance(n := getattr(config, name, None), int) and n > 0), default)

    width, heads = size("hidden_size", default=1024), size("num_attention_heads", default=1)
    head_dim, layers = size("head_dim", default=width // heads), size("num_hidden_layers", default=1)
    kv = 2 * size("num_key_value_heads", default=heads) * head_dim
    inner = size("moe_intermediate_size", "intermediate_size", default=4 * width) * size(
        "num_experts_per_tok", default=1
    )
    linears = [m for m in model.modules() if isinstance(m, nn.Linear) and m is not head]
    return Shape(
        sum(getattr(p, "ds_numel", p.numel()) for p in model.parameters()),
        sum(getattr(p, "ds_numel", p.numel()) for p in model.parameters() if p.requires_grad),
        sum(m.in_features + m.out_features for m in linears), layers, width,
        8 * width + 2 * heads * head_dim + kv + 4 * inner, layers * kv, size("vocab_size", default=0),
        bool(decoder_layers(model)),
    )  # fmt: skip


class MemoryPlan:
    """In bytes, on one rank. Training's gradients and activations take turns with decoding's weights and KV cache."""

    def __init__(self, job: Job, ranks: int) -> None:
        self._job, self._ranks, rl = job, ranks, job.config.rl
        self._size, self._on_gpu = dtype_of(job.deepspeed).itemsize, job.device.type == "cuda"
        self._stage = job.stage
        self.held: dict[str, int] = dict.fromkeys(("weights", "optimizer"), 0)
        self.gradients = self.offloaded = 0
        policy = self._policy = shape_of(job.model)
        self._add(policy, "weights", job.deepspeed)
        if rl.algorithm.kl_coef and not rl.lora:
            self._add(policy, "reference")
        if rl.algorithm.teacher:
            self._add(shape_of(job.model_path(rl.algorithm.teacher)), "teacher")
        if rl.algorithm.advantage == "gae":
            name = rl.algorithm.critic.model
            self._add(shape_of(job.model_path(name)) if name else policy, "critic", job.critic_deepspeed)
        for guest in (each for each in rl.auxiliary_models.values() if not each.base_url):
            size = shape_of(job.model_path(guest.model)).weights * self._size
            self.held["auxiliary"] = self.held.get("auxiliary", 0) + size
        scorers = (each for source in job.sources if source.reward for each in source.reward.scorers.values())
        if size := sum(scorer.weight_bytes() for scorer in scorers):
            self.held["reward models"] = size

        is_gathered = self._stage == 3 and (ranks > 1 or (self._on_gpu and offloads(job.deepspeed, "param")))
        self.gathered = policy.weights * self._size * is_gathered
        self._sequence = job.longest_prompt + rl.sampling.max_new_tokens
        self._head = (GPU_CHUNK if self._on_gpu else CPU_CHUNK) * policy.vocabulary * (4 + self._size)
        self._token_logits = max(1, policy.vocabulary) * (4 if rl.fp32_head else self._size)
        self._token_kv = policy.kv * self._size
        self._limit = int(rl.memory_limit_gb * GIB) if rl.memory_limit_gb else math.inf
        self.at_hand = self._at_hand(0 if isinstance(job.model, str) else policy.weights * self._size)
        self._left = self.at_hand - sum(self.held.values())

    def _at_hand(self, given: int) -> int:
        job = self._job
        free = free_bytes(job.device) // (1 if self._on_gpu else ranks_on_this_machine())
        is_loaded = given and language_model(job.model).device == job.device
        return int(min(free + given * is_loaded, self._limit))

    def _add(self, shape: Shape, name: str, config: dict[str, Any] | None = None) -> None:
        """A model with a config is trained."""
        job, lora = self._job, self._job.config.rl.lora

        def share(size: int, from_stage: int, offload: str) -> int:
            size //= self._ranks if self._stage >= from_stage else 1
            block = job.deepspeed["zero_optimization"].get(f"offload_{offload}") or {}
            if self._stage < from_stage or not offloads(job.deepspeed, offload):
                return size
            if block.get("device") == "nvme":
                return 0
            moved = int(size * block.get("ratio", 1)) * self._on_gpu
            self.offloaded += moved
            return size - moved

        self.held[name] = share(shape.weights * self._size, 3, "param")
        if config:
            trained, optimizer = shape.adapter * lora.r if lora else shape.trained, config["optimizer"]
            states = 2 if "adam" in optimizer["type"].lower() else int(optimizer["type"] != "SGD")
            has_master = self._stage > 0 or self._size < 4
            self.held["optimizer"] += share(trained * 4 * (states + has_master), 1, "optimizer")
            is_fp32 = config.get("data_types", {}).get("grad_accum_dtype") == "fp32"
            self.gradients = max(self.gradients, share(trained * (4 if is_fp32 else self._size), 2, "optimizer"))

    @property
    def token_activations(self) -> int:
        policy = self._policy
        kept = policy.layer_input if self._job.is_checkpointed else policy.layer_activations
        return (policy.layers * kept + policy.layer_activations) * self._size

    @property
    def needs_checkpointing(self) -> bool:
        """Where the config leaves it open. A sequence is never split over micro-batches."""
        is_open = self._job.config.rl.activation_checkpointing is None and self._policy.can_checkpoint
        return is_open and self._sequence * self.token_activations > self._room_for_activations

    @property
    def _room_for_activations(self) -> int:
        # DeepSpeed flattens the gradients into a second copy, and reduces them through a bucket.
        bucket = self._job.deepspeed["zero_optimization"].get("reduce_bucket_size", 5e8) * 4 * self._on_gpu
        return int(self._left - 2 * self.gradients - bucket * bool(self._stage) - self._head)

    @property
    def affordable_tokens(self) -> int:
        """In a micro-batch."""
        tokens = int(ACTIVATION_SHARE * self._room_for_activations) // self.token_activations
        return max(FEWEST_TOKENS, tokens - tokens % FEWEST_TOKENS)

    def kept_logits(self, budget: int) -> int:
        """Tokens of a micro-batch whose logits fit beside its activations."""
        room = ACTIVATION_SHARE * self._room_for_activations - max(budget, self._sequence) * self.token_activations
        return max(0, min(budget, int(room) // self._token_logits))

    @property
    def kv_tokens(self) -> int:
        room = self._left - self.gathered - self.gradients * (self._stage == 3)  # ZeRO-3 keeps its buffer
        room -= int(COPIED_SHARE * self._policy.weights * self._size)
        size = GPU_SHARE * room if self._on_gpu else min(CPU_LIMIT, CPU_SHARE * room)
        return self._job.config.rl.rollout.kv_cache_tokens or max(0, int(size) // self._token_kv)

    def check(self) -> None:
        """Refuses only what cannot fit even with the smallest batches."""
        held, sequence = sum(self.held.values()), self._sequence
        on_host = free_bytes(torch.device("cpu")) // ranks_on_this_machine()
        for what, needed, at_hand, advice in (
            ("Weights, gradients and the optimizer", held + self.gradients, self.at_hand, ADVICE["loading"]),
            ("Offloaded weights and states", self.offloaded, on_host, "Offload less, or use more machines"),
            (
                f"The whole weights and the KV cache of one sequence, {sequence:,} tokens, beside training's state",
                held + self.gathered + sequence * self._token_kv, self.at_hand,
                f"Lower rl.sampling.max_new_tokens, {TO_HOLD_LESS}",
            ),
        ):  # fmt: skip
            if needed > at_hand:
                limit = " under rl.memory_limit_gb" * (at_hand == self._limit)
                raise OutOfMemory(
                    f"{what} need {_size(needed)} on each rank, which has {_size(at_hand)}{limit}. {advice}."
                )
        if sequence * self.token_activations > self._room_for_activations:
            warn_once(f"A sequence of the full {sequence:,} tokens may not fit while training. {ADVICE['training']}.")

    def describe(self, budget: int) -> str:
        activations = budget * self.token_activations + self._head + self.kept_logits(budget) * self._token_logits
        checkpointed = ", checkpointed" * self._job.is_checkpointed
        rows = [(name, size, "") for name, size in self.held.items()] + [
            ("gradients", self.gradients, "while training"),
            ("activations", activations, f"while training, for {budget:,} tokens a micro-batch{checkpointed}"),
            *[("whole weights", self.gathered, "while decoding")] * bool(self.gathered),
            ("KV cache", self.kv_tokens * self._token_kv, f"while decoding, at most: {self.kv_tokens:,} tokens"),
            *[("offloaded", self.offloaded, "in the host's memory")] * bool(self.offloaded),
        ]
        lines = (f"  {name:<14}{_size(size):>10}  {note}".rstrip() for name, size, note in rows)
        return "\n".join([f"memory:   {_size(self.at_hand)} at hand on a rank, of which, by estimate:", *lines])


def preview(job: Job, ranks: int) -> str:
    """The plan of a new run on this machine. It refuses nothing: a dry run may be on a smaller one."""
    job = copy.copy(job)
    plan = MemoryPlan(job, ranks)
    job.is_checkpointed |= plan.needs_checkpointing
    text = plan.describe(job.config.rl.micro_batch_tokens or min(MOST_TOKENS[job.device.type], plan.affordable_tokens))
    try:
        plan.check()
    except OutOfMemory as error:
        return f"{text}\nThis would not fit here. {error}"
    return text


def _size(size: float) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / 2**20:,.1f} MiB"
