"""Remembers the model calls of unfinished episodes, so that a checkpoint can hold them.

A workflow's own state is not saved. After a resume it runs again, and each call that it has made
before gets the tokens that were sampled then. If its environment answers differently this time,
the prompt differs, and that call is sampled anew.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import TypedDict

from deepspeed_rl.config.rollout import SamplingConfig
from deepspeed_rl.rollout.base import Completion, FinishReason
from deepspeed_rl.rollout.streaming import StreamingEngine
from deepspeed_rl.seeds import derive_seed, turn_seed
from deepspeed_rl.types import Prompt


class SavedCall(TypedDict):
    """A model call as a checkpoint stores it. The keys are part of that format."""

    generated_ids: list[int]
    logprobs: list[float]
    versions: list[int]
    finish_reason: FinishReason | None
    # This is a hash of the prompt and of the settings that end the response.
    request: int
    # These are the routed experts. Older checkpoints lack the key.
    routes: bytes
    # Older checkpoints lack this key too.
    sampling_masks: bytes


class Journal:
    """Identifies each model call by its seed, which derives from its episode's seed and turn."""

    def __init__(self) -> None:
        self._calls: dict[int, Completion | SavedCall] = {}

    def submit(
        self, engine: StreamingEngine, prompt: Prompt, sampling: SamplingConfig
    ) -> Completion:
        """Submits a request, and restores its saved tokens. The result may be finished already."""
        completion = engine.submit(prompt, sampling)
        seed = completion.sampling.seed or 0
        saved = self._calls.get(seed)
        self._calls[seed] = completion
        if isinstance(saved, dict) and saved["request"] == _hash_request(completion):
            engine.interrupt(completion)
            _restore_call(completion, saved)
            if completion.finish_reason == "interrupted":
                engine.resume(completion)
        return completion

    def keep_only(self, episode_seeds: Iterable[int]) -> None:
        """Forgets the calls of all other episodes."""
        self._calls = {seed: self._calls[seed] for seed in self._list_call_seeds(episode_seeds)}

    def export(self, episode_seeds: Iterable[int]) -> dict[int, SavedCall]:
        """Returns these episodes' calls by seed, as plain values."""
        exported = {}
        for seed in self._list_call_seeds(episode_seeds):
            call = self._calls[seed]
            exported[seed] = _save_call(call) if isinstance(call, Completion) else call
        return exported

    def load(self, calls: dict[int, SavedCall]) -> None:
        """Adds calls from `export`."""
        self._calls.update(calls)

    def _list_call_seeds(self, episode_seeds: Iterable[int]) -> Iterator[int]:
        for episode_seed in episode_seeds:
            for turn in itertools.count(1):
                seed = turn_seed(episode_seed, turn)
                if seed not in self._calls:
                    break
                yield seed


def _hash_request(completion: Completion) -> int:
    sampling = completion.sampling
    image_keys = [image.key for image in completion.images]
    return derive_seed(*completion.prompt_ids, sampling.max_new_tokens, *sampling.stop, *image_keys)


def _save_call(completion: Completion) -> SavedCall:
    return {
        "generated_ids": completion.generated_ids,
        "logprobs": completion.logprobs,
        "versions": completion.versions,
        "finish_reason": completion.finish_reason,
        "request": _hash_request(completion),
        "routes": bytes(completion.routed_experts),
        "sampling_masks": bytes(completion.sampling_masks),
    }


def _restore_call(completion: Completion, saved: SavedCall) -> None:
    completion.generated_ids = saved["generated_ids"]
    completion.logprobs = saved["logprobs"]
    completion.versions = saved["versions"]
    completion.finish_reason = saved["finish_reason"] or "interrupted"
    completion.routed_experts = bytearray(saved.get("routes", b""))
    completion.sampling_masks = bytearray(saved.get("sampling_masks", b""))
