"""Estimates a step's time for the dry run: the floor, and what the memory plan adds to it."""

import math
from typing import NamedTuple

import numpy as np

from deepspeed_rl.memory.decoding import CacheSize
from deepspeed_rl.memory.optimizer import OptimizerMemory
from deepspeed_rl.memory.plan import MemoryPlan
from deepspeed_rl.memory.usage import format_bytes
from deepspeed_rl.model.spec import ModelSpec
from deepspeed_rl.rollout.factory import is_scripted
from deepspeed_rl.speed import floor
from deepspeed_rl.speed.decode_attention import compute_attention_seconds
from deepspeed_rl.speed.model_cost import ModelCost
from deepspeed_rl.speed.rates import Rates
from deepspeed_rl.speed.run_costs import count_run_costs
from deepspeed_rl.trainer.setup.job import Job
from deepspeed_rl.workflows.workflow import Environment

# All these figures are assumptions, which no GPU has confirmed.

# A run reaches this share of the device's rates.
EFFICIENCY = 0.6
# However small a layer is, a GPU needs so long for its ten or so kernels in a decode step.
DECODE_LAYER_SECONDS = 25e-6
# The host needs so long to launch a layer's forward pass, and twice that for its backward pass.
LAUNCH_LAYER_SECONDS = 0.5e-3
COLLECTIVE_SECONDS = 15e-6


class Phase(NamedTuple):
    """A part of a step, in seconds."""

    name: str
    floor: float
    estimate: float
    note: str = ""


class _ModelWork(NamedTuple):
    """What one model does with a step's tokens."""

    name: str
    cost: ModelCost
    spec: ModelSpec
    forwards: float  # The passes without a gradient.
    optimizer: OptimizerMemory | None  # A model that has one trains in every epoch.


def may_fall_back(spec: ModelSpec) -> bool:
    """True if a trace without weights has failed, or has found a layer that cannot be packed.

    Only the comparison at start-up decides, and it needs the weights.
    """
    is_traced = spec.attention or spec.mixers
    return not is_traced or any(layer.unsupported_reason for layer in spec.layers)


class StepEstimate:
    """The time of a step after the first, on the busiest rank.

    Attributes:
        phases: The parts of the step, in their order. Nothing overlaps.
        prompt_tokens: The length that every prompt is taken to have.
        decodes: True if a model samples the replies.
        has_graphs: True if decoding on a GPU is taken to run in CUDA graphs.
    """

    def __init__(self, job: Job, plan: MemoryPlan, rates: Rates, oversamples: bool = False) -> None:
        self._job = job
        self._oversamples = oversamples
        self._rl = job.config.rl
        self._plan = plan
        self._holdings = plan.holdings
        self._rates = rates
        self._costs = count_run_costs(plan.holdings)
        self._ranks = job.cluster.ranks
        self._samples = self._rl.sampling.n_samples_per_prompt
        self._new_tokens = self._rl.sampling.max_new_tokens
        self.prompt_tokens = 0 if job.supervised else _find_mean_prompt_length(job)
        self._decode_steps = 0.0
        step_size = self._rl.prompts_per_step * self._samples
        self._mini_batches = math.ceil(step_size / job.deepspeed.update_size)

        if job.supervised:
            chunks_per_group = 1
            rows = job.supervised.sample_rows()
        else:
            # Each chunk of a group computes the prompt again.
            chunk_rows = self._count_chunk_rows()
            chunks_per_group = math.ceil(self._samples / chunk_rows)
            lengths = [self._new_tokens] * self._samples
            rows = [(floor.group_replies(lengths, chunk_rows, self.prompt_tokens).sequences, 1.0)]
        step_chunks = self._rl.prompts_per_step * chunks_per_group
        self._chunks_per_update = math.ceil(step_chunks / self._mini_batches / self._ranks)
        groups = self._mini_batches * self._chunks_per_update / chunks_per_group
        # The rank's part of a step has `count` times the `tokens` of each pair.
        self._batch = [(tokens, share * groups) for tokens, share in rows]
        self._num_tokens = sum(tokens.num_tokens * count for tokens, count in self._batch)

        self.decodes = not job.supervised and not is_scripted(job.engine_class)
        rollout = self._rl.rollout
        may_use_hf = rollout.engine == "hf" or may_fall_back(plan.holdings.policy.spec)
        self.has_graphs = rollout.use_graph_capture and not may_use_hf
        self.phases = [self._estimate_rollout()] if self.decodes else []
        all_work = self._list_model_work()
        self.phases += map(self._estimate_passes, all_work)
        if self._ranks > 1 and rates.link:
            self.phases.append(self._estimate_traffic(rates.link, all_work))

    def _make_replies(self, rows: int) -> floor.Replies:
        return floor.group_replies([self._new_tokens] * rows, self._samples, self.prompt_tokens)

    def _count_chunk_rows(self) -> int:
        """Returns how many samples of a group share a micro-batch, as `dispatch` splits them."""
        deepspeed = self._job.deepspeed
        room = self._plan.batches.token_budget - self.prompt_tokens
        return min(
            self._samples,
            # A reply's last token is no input.
            max(1, room // max(1, self._new_tokens - 1)),
            deepspeed.micro_batch_size or self._samples,
            math.ceil(deepspeed.update_size / self._ranks),
        )

    def _count_rows_at_once(self, cache: CacheSize) -> int:
        """Returns how many samples one engine decodes together, under the lowest of all limits."""
        rl = self._rl
        tp_size = self._holdings.tensor_parallel
        row_tokens = self._new_tokens + self.prompt_tokens / self._samples
        limits = [cache.rows, cache.tokens / row_tokens]
        if rl.sampling.continuous_batch_size:
            limits.append(rl.sampling.continuous_batch_size)
        if rl.max_concurrent_rollouts:
            groups = math.ceil(rl.max_concurrent_rollouts / self._ranks) * tp_size
            limits.append(min(groups, rl.max_concurrent_rollouts) * self._samples)
        # Each rank has its own pool of an environment, and so has each of its Ray actors.
        pools = tp_size * (rl.ray.runners if rl.ray else 1)
        total_weight = sum(source.weight for source in self._job.sources)
        for source in self._job.sources:
            if isinstance(source.workflow, Environment) and source.weight:
                episodes = pools * source.workflow.settings.pool_size
                limits.append(episodes * total_weight / source.weight)
        return max(1, int(min(limits)))

    def _estimate_rollout(self) -> Phase:
        assert self._plan.cache
        rows = self._plan.cache.demands[0].sequences
        if not self._rl.algorithm.dynamic_sampling:
            return self._estimate_decoding(rows)

        from deepspeed_rl.trainer.oversampling import list_waves

        waves = list_waves(self._rl, self._oversamples)
        rank_share = rows / self._samples / self._rl.prompts_per_step
        wave_rows = [math.ceil(rank_share * groups) * self._samples for groups in waves]
        phases = [self._estimate_decoding(each) for each in wave_rows]
        note = phases[0].note
        if len(waves) > 1:
            note = f"{sum(wave_rows):,} samples in {len(waves)} waves"
        elif self._oversamples:
            note += ", with oversampling"
        least = sum(phase.floor for phase in phases)
        return Phase("rollout", least, sum(phase.estimate for phase in phases), note)

    def _estimate_decoding(self, rows: int) -> Phase:
        """Estimates the sampling of so many rows that start together."""
        cache_plan = self._plan.cache
        assert cache_plan
        policy = self._costs.policy
        # The ranks of a tensor-parallel group act as one faster device.
        tp_size = self._holdings.tensor_parallel
        rates = Rates(tp_size * self._rates.bandwidth, tp_size * self._rates.flops)
        replies = self._make_replies(rows)
        prefill = floor.count_forward_flops(policy, replies.prompts) / rates.flops
        copies = 1 + self._rl.max_staleness
        least = prefill + floor.compute_decode_seconds(policy, replies, rates, copies)

        fitting_rows = self._count_rows_at_once(cache_plan.size)
        # With stale groups, the next steps' rows fill whatever room is left.
        waves = math.ceil(copies * rows / fitting_rows)
        wave = self._make_replies(math.ceil(copies * rows / waves))
        wave_seconds = self._compute_wave_seconds(wave, rates) / EFFICIENCY
        note = f"{rows:,} samples"
        if fitting_rows < rows:
            note += f", of which {fitting_rows:,} fit at once"
        if self._holdings.on_gpu:
            num_layers = len(self._holdings.policy.spec.layers)
            # Without a CUDA graph, the host launches every layer of every decode step.
            layer_seconds = DECODE_LAYER_SECONDS if self.has_graphs else LAUNCH_LAYER_SECONDS
            launch_seconds = self._new_tokens * num_layers * layer_seconds
            if launch_seconds > wave_seconds:
                wave_seconds = launch_seconds
                note += ", bound by kernel launches"
        self._decode_steps += self._new_tokens * waves / copies
        return Phase("rollout", least, prefill / EFFICIENCY + wave_seconds * waves / copies, note)

    def _compute_wave_seconds(self, wave: floor.Replies, group_rates: Rates) -> float:
        """Attention's kernels follow the products with the weights, so their times add up."""
        holdings = self._holdings
        spec = holdings.policy.spec
        tp_size = holdings.tensor_parallel
        policy = self._costs.policy
        if tp_size > 1:
            from deepspeed_rl.model.tensor_parallel import TensorParallelPlan

            spec = TensorParallelPlan(holdings.policy.skeleton, spec, 0, tp_size).shard_spec(spec)
            # Every rank of the group rewrites all the recurrent states.
            policy = policy._replace(state_bytes=tp_size * policy.state_bytes)
        if not spec.attention:
            # An untraced model has no shapes, so its KV cache counts as it does in the floor.
            return floor.compute_decode_seconds(policy, wave, group_rates)
        products = floor.compute_decode_seconds(policy._replace(attention=[]), wave, group_rates)
        has_cascade = holdings.on_gpu and self._rl.fast_paths.cascade_attention
        shapes = spec.attention.values()
        return products + compute_attention_seconds(shapes, wave, self._rates, has_cascade)

    def _list_model_work(self) -> list[_ModelWork]:
        algorithm = self._rl.algorithm
        costs = self._costs
        holdings = self._holdings
        work = []

        def add(
            name: str, cost: ModelCost, forwards: float, optimizer: OptimizerMemory | None = None
        ) -> None:
            is_reference = name == "teacher" and algorithm.teacher == "reference"
            model_name = "reference" if is_reference else name
            spec = holdings.shapes_by_name.get(model_name, holdings.policy).spec
            work.append(_ModelWork(name, cost, spec, forwards, optimizer))

        # A reference that only teaches has no pass beside the teacher's.
        is_compared = algorithm.is_paired or algorithm.kl_coef
        if is_compared and not self._job.model_source.skips_reference:
            add("reference", costs.reference, forwards=1)
        has_divergence = algorithm.divergence is not None
        if costs.teacher:
            # For a divergence, the teacher runs in every epoch.
            add("teacher", costs.teacher, forwards=algorithm.epochs if has_divergence else 1)
        if costs.critic:
            add("critic", costs.critic, forwards=1, optimizer=holdings.optimizers[1])
        # The first mini-batch gets its old log-probabilities from its training pass.
        forwards = 1 - 1 / self._mini_batches
        has_kl_reward = algorithm.kl_coef and algorithm.kl_in == "reward"
        if self._job.supervised:
            forwards = 0
        elif (costs.teacher and not has_divergence) or has_kl_reward:
            forwards = 1
        add("update", costs.policy, forwards, holdings.optimizers[0])
        return work

    def _estimate_passes(self, work: _ModelWork) -> Phase:
        epochs = self._rl.algorithm.epochs if work.optimizer else 0
        flops = recomputed = 0.0
        for tokens, count in self._batch:
            flops += count * work.forwards * floor.count_forward_flops(work.cost, tokens)
            flops += count * epochs * floor.count_training_flops(work.cost, tokens)
            layers_alone = tokens._replace(num_actions=0)
            recomputed += count * epochs * floor.count_forward_flops(work.cost, layers_alone)
        least = flops / self._rates.flops

        seconds = least
        note = f"{round(self._num_tokens):,} tokens"
        if epochs > 1:
            note += f", {epochs} times"
        if epochs and self._plan.batches.is_checkpointed:
            seconds += recomputed / self._rates.flops
            note += ", checkpointed"
        seconds = max(seconds, self._count_moved_bytes(work, epochs) / self._rates.bandwidth)
        if work.optimizer:
            # Each optimizer step reads and writes its states.
            moved = epochs * self._mini_batches * 2 * work.optimizer.states
            seconds += moved / self._rates.bandwidth
        seconds /= EFFICIENCY
        if self._holdings.on_gpu:
            layer_passes = (work.forwards + 3 * epochs) * len(work.spec.layers)
            launch_seconds = self._count_micro_batches() * layer_passes * LAUNCH_LAYER_SECONDS
            if launch_seconds > seconds:
                seconds = launch_seconds
                note += ", bound by kernel launches"
        return Phase(work.name, least, seconds, note)

    def _count_moved_bytes(self, work: _ModelWork, epochs: int) -> float:
        """Each pass reads the weights, which bounds a small micro-batch, above all with experts."""
        micro_batches = self._count_micro_batches()
        size = float(floor.count_weight_bytes(work.cost, self._num_tokens / micro_batches))
        training_passes = 3 if self._plan.batches.is_checkpointed else 2
        # A backward pass also reads and writes the gradients.
        trained_share = work.cost.trained_weights / work.cost.active_weights
        sizes_moved = work.forwards + epochs * (training_passes + 2 * trained_share)
        return micro_batches * sizes_moved * size

    def _estimate_traffic(self, link: float, all_work: list[_ModelWork]) -> Phase:
        """Counts the numbers that a rank receives in a ring."""
        holdings = self._holdings
        spec = holdings.policy.spec
        epochs = self._rl.algorithm.epochs
        stage = self._job.deepspeed.stage
        is_sharded = stage == 3
        micro_batches = self._count_micro_batches()
        reduces_once = stage < 2 or self._plan.batches.reduces_once
        reductions = self._mini_batches if reduces_once else micro_batches
        received = 0.0
        if is_sharded and self.decodes:
            received += spec.num_parameters
        for work in all_work:
            weights = work.spec.num_parameters
            if is_sharded:
                received += work.forwards * micro_batches * weights
            if is_sharded and work.optimizer:
                received += epochs * micro_batches * (2 * weights + work.optimizer.trained)
            elif work.optimizer:
                # An all-reduce moves the gradients twice. ZeRO then gathers the new weights.
                gathers = self._mini_batches if stage else 0
                received += epochs * (2 * reductions + gathers) * work.optimizer.trained
        received *= 1 - 1 / self._ranks

        latency = 0.0
        if self.decodes and holdings.tensor_parallel > 1:
            all_reduces = 2 * len(spec.layers) + 1
            group = self._make_replies(self._samples).sequences
            hidden_states = 2 * all_reduces * group.num_tokens * spec.hidden_size
            logits = group.num_actions * spec.vocab_size
            groups = self._rl.prompts_per_step / self._ranks
            received += (holdings.tensor_parallel - 1) * groups * (hidden_states + logits)
            latency = self._decode_steps * (all_reduces + 1) * COLLECTIVE_SECONDS
        size = received * holdings.number_bytes
        note = f"{format_bytes(size)} at {link / 1e9:,.0f} GB/s"
        return Phase("traffic", 0, size / link / EFFICIENCY + latency, note)

    def _count_micro_batches(self) -> int:
        """Returns a rank's number in one epoch."""
        deepspeed = self._job.deepspeed
        count = self._num_tokens / self._mini_batches / self._plan.batches.token_budget
        if deepspeed.micro_batch_size:
            count = max(count, deepspeed.update_size / self._ranks / deepspeed.micro_batch_size)
        # A sequence that is over the budget is not split.
        return self._mini_batches * min(math.ceil(count), self._chunks_per_update)


def _find_mean_prompt_length(job: Job) -> int:
    """An environment's prompts are not known before it runs."""
    known = [(source.table.mean_length, source.weight) for source in job.sources if source.table]
    if not known:
        return 1
    lengths, weights = zip(*known, strict=True)
    return max(1, round(np.average(lengths, weights=weights)))
