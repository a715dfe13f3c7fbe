"""Describes what replaces a fast path that fails its self-test, and records the results."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from deepspeed_rl.config.fast_paths import FastPaths
from deepspeed_rl.errors import warn_once
from deepspeed_rl.kernels.selection import active_paths, set_paths, use_paths

_WITHOUT_GRAPHS = "and decoding runs without CUDA graphs, several times more slowly"
# These are the keys of rl.fast_paths. Each text completes the sentence "As a fallback, ...".
_COSTS = {
    "flash_attention": (
        "training uses our Triton attention for all micro-batches, which may be slower"
    ),
    "prefix_gradients": "PyTorch sums the gradients of shared keys, which takes more launches",
    "varlen_attention": (
        "training copies shared prefixes, or attends in PyTorch, which takes more time and memory"
    ),
    "prefill_attention": (
        "prefill copies keys and values out of the cache, which is slower for long prompts"
    ),
    "decode_attention": f"attention runs in PyTorch, {_WITHOUT_GRAPHS}",
    "cascade_attention": (
        "each sample reads its prompt's keys by itself, which is slower for long prompts"
    ),
    "latent_attention": f"attention runs in PyTorch, {_WITHOUT_GRAPHS}",
    "sampler": f"PyTorch draws the tokens, {_WITHOUT_GRAPHS}",
    "sampler_candidates": "top-k and top-p search the whole vocabulary, which is slower",
    "logprobs": "PyTorch computes log-probabilities, which takes more time and memory",
    "kept_logits": (
        "the backward pass computes the logits again, which makes the update a little slower"
    ),
    "foreach_gradients": "each small gradient is added by itself, which takes the host longer",
    "experts": f"experts run one after the other in PyTorch, {_WITHOUT_GRAPHS}",
    "gated_delta_step": f"PyTorch updates the recurrent states, {_WITHOUT_GRAPHS}",
    "gated_delta_chunks": (
        "PyTorch runs the chunks of gated delta and Mamba-2 layers, several times more slowly"
    ),
    "fused_projections": "linear layers decode one by one, which is a little slower",
    "cpu_linear": "PyTorch's linear layers run, which are slower on this CPU",
    "cpu_norm": "the model's own norms run, which is a little slower",
    "compiled_prefill": "prefill runs without torch.compile, which is slower for long prompts",
    "overlapped_bursts": (
        "the GPU waits for the host after each burst of decode steps, which is a little slower"
    ),
    "arena": (
        "every rollout allocates its memory and captures its graphs again, "
        "which makes each flip slower"
    ),
    "reward_kernels": "the host compares the answers, which is slower for long replies",
}


class FastPath(NamedTuple):
    """`switch` is the config key that turns the path off, and `cost` says what is lost then."""

    switch: str
    cost: str


FAST_PATHS = {name: FastPath(f"rl.fast_paths.{name}", cost) for name, cost in _COSTS.items()}
FAST_PATHS["cuda_graphs"] = FastPath(
    "rl.rollout.use_graph_capture", "every decode step is launched by the host, which is slower"
)
FAST_PATHS["compiled_decode"] = FastPath(
    "rl.rollout.compile", "decoding runs without torch.compile, which is slower"
)
FAST_PATHS["compiled_training"] = FastPath(
    "rl.compile", "the update runs without torch.compile, with more time and memory"
)

# The PyTorch references of these paths wait for the device, which a CUDA graph cannot do.
NEEDED_BY_GRAPHS = frozenset(name for name, cost in _COSTS.items() if _WITHOUT_GRAPHS in cost)

# These hold this process's results: the paths that passed, and the warning for each that failed.
passed: set[str] = set()
failed: dict[str, str] = {}


def fall_back(name: str, cause: str) -> None:
    """Warns that a path has failed its self-test, and turns it off."""
    switch, cost = FAST_PATHS[name]
    failed[name] = (
        f"The fast path {name} failed its self-test: {cause.rstrip('.')}. As a fallback, {cost}. "
        f"To skip this test, set {switch} to false."
    )
    warn_once(failed[name])
    turn_off(name)


def turn_off(name: str) -> None:
    """Turns a path off until the enclosing `use_paths` ends, if it is one of `FastPaths`."""
    if hasattr(active_paths(), name):
        set_paths(replace(active_paths(), **{name: False}))


@contextmanager
def record_self_tests(paths: FastPaths) -> Iterator[None]:
    """Activates a run's fast paths, and starts a new record of their results."""
    passed.clear()
    failed.clear()
    with use_paths(paths):
        yield
