"""Records an episode's turns as token sequences. What was sampled is never tokenized again.

Decoding and encoding again can give other tokens, and training must see those that were sampled.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from deepspeed_rl.rollout.base import Completion
from deepspeed_rl.tokenization.encoding import encode_continuation, encode_prompts
from deepspeed_rl.types import Experience, Prompt


class _KnownText(NamedTuple):
    """A text whose tokens are `tokens[:num_tokens]`. The list is a sequence's own, not a copy."""

    text: str
    tokens: list[int]
    num_tokens: int


class Transcript:
    """An episode's sequences. A turn whose prompt does not extend the last one starts a new one."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._sequences: list[Experience] = []
        self._sequence_index_by_turn: list[int] = []
        # A call's seed identifies it. The value is its sequence, and its turn in that sequence.
        self._turn_by_seed: dict[int | None, tuple[Experience, int]] = {}
        self._known_texts: list[_KnownText] = []

    @property
    def num_turns(self) -> int:
        return len(self._sequence_index_by_turn)

    def find_known_prefix(self, text: str) -> tuple[int, list[int]]:
        """Finds the longest earlier prompt, with or without its reply, that `text` begins with.

        Returns:
            Its length in characters, and its tokens. Of equally long ones, the latest wins.
        """
        matches = [known for known in reversed(self._known_texts) if text.startswith(known.text)]
        if not matches:
            return 0, []
        longest = max(matches, key=lambda known: len(known.text))
        return len(longest.text), longest.tokens[: longest.num_tokens]

    def encode(self, text: str) -> list[int]:
        """Returns the tokens of the text's known prefix, followed by those of the rest."""
        num_known_chars, known_tokens = self.find_known_prefix(text)
        if not num_known_chars:
            return encode_prompts([text], self._tokenizer)[0]
        previous = self._tokenizer.decode(known_tokens[-1:])
        return known_tokens + encode_continuation(text[num_known_chars:], self._tokenizer, previous)

    def get_action_mask(self, token_ids: list[int]) -> list[bool]:
        """Returns the action mask of the longest sequence that `token_ids` begins with."""
        masks = [
            sequence.action_mask
            for sequence in self._sequences
            if _starts_with(token_ids, sequence.tokens)
        ]
        return max(masks, key=len, default=[])

    def add_routed_experts(self, prompt: Prompt) -> Prompt:
        """Gives a prompt the experts of the sequence that it extends, which training replays."""
        has_routes = self._sequences and self._sequences[-1].routes
        if not has_routes or not self._extends_last_sequence(prompt):
            return prompt
        return replace(prompt, routed_experts=self._sequences[-1].routes)

    def record_turn(self, completion: Completion) -> Experience:
        """Adds a prompt and its reply, and returns the sequence that holds them.

        Only the latest sequence is ever extended, so turns stay in the order in which they ended.
        """
        prompt = Prompt(completion.prompt_ids, completion.images)
        routes = bytes(completion.routed_experts)
        # A sequence has one record of experts, which must hold for all of its turns.
        is_continued = self._extends_last_sequence(prompt) and routes.startswith(
            self._sequences[-1].routes
        )
        if not is_continued:
            self._sequences.append(Experience([], temperature=completion.sampling.temperature))
        sequence = self._sequences[-1]
        self._sequence_index_by_turn.append(len(self._sequences) - 1)
        self._turn_by_seed[completion.sampling.seed] = (sequence, len(sequence.turn_lengths))

        new_prompt_ids = completion.prompt_ids[len(sequence.tokens) :]
        reply_ids = completion.generated_ids
        sequence.action_mask += [False] * len(new_prompt_ids) + [True] * len(reply_ids)
        sequence.tokens += new_prompt_ids + reply_ids
        sequence.logprobs += completion.logprobs
        sequence.versions += completion.versions
        sequence.sampling_masks += completion.sampling_masks
        sequence.images = completion.images
        sequence.routes = routes
        sequence.turn_lengths.append(len(reply_ids))
        sequence.finish_reason = completion.finish_reason or "interrupted"
        return sequence

    def record_tool_calls(
        self, completion: Completion, calls: Sequence[Mapping[str, object]]
    ) -> None:
        """Keeps a turn's parsed calls in its sequence's `info["tool_calls"]`, by turn."""
        sequence, turn = self._turn_by_seed[completion.sampling.seed]
        # The dict is replaced and not changed, because earlier copies of the episode share it.
        sequence.info["tool_calls"] = sequence.info.get("tool_calls", {}) | {turn: calls}

    def record_texts(
        self, completion: Completion, tokens: list[int], prompt: str, reply: str, eos: str
    ) -> None:
        """Records the texts of a turn, so that a later prompt that quotes them reuses the tokens.

        `tokens` begins with the completion's prompt and reply.
        """
        prompt_end = len(completion.prompt_ids)
        turn_end = prompt_end + len(completion.generated_ids)
        reply_end = turn_end - 1 if completion.finish_reason == "eos" else turn_end
        self._known_texts.append(_KnownText(prompt, tokens, prompt_end))
        self._known_texts.append(_KnownText(prompt + reply, tokens, reply_end))
        if eos:
            self._known_texts.append(_KnownText(prompt + reply + eos, tokens, turn_end))

    def get_episode(
        self, reward: float | Sequence[float] | None, is_truncated: bool
    ) -> list[Experience]:
        """Returns a copy of the sequences. `reward` is the episode's, or one for each turn."""
        episode = [_copy_experience(sequence) for sequence in self._sequences]
        if isinstance(reward, Sequence):
            if len(reward) != self.num_turns:
                raise ValueError(
                    f"Got {len(reward)} rewards for {self.num_turns} turns. "
                    "Give one a turn, or one number."
                )
            for index, turn_reward in zip(self._sequence_index_by_turn, reward, strict=True):
                episode[index].turn_rewards.append(turn_reward)
            for experience in episode:
                experience.reward = sum(experience.turn_rewards)
        elif episode:
            episode[-1].reward = reward
        if episode and is_truncated:
            episode[-1].finish_reason = "length"
        return episode

    def _extends_last_sequence(self, prompt: Prompt) -> bool:
        if not self._sequences:
            return False
        last = self._sequences[-1]
        # Different images have the same placeholder tokens, so the images are compared too.
        has_same_images = _starts_with(prompt.images, last.images)
        return has_same_images and _starts_with(prompt.token_ids, last.tokens)


def _starts_with(items: Sequence[object], prefix: Sequence[object]) -> bool:
    return items[: len(prefix)] == prefix


def _copy_experience(experience: Experience) -> Experience:
    """Copies the lists and dicts too, so that later turns do not change the copy."""
    return Experience(**{name: copy.copy(value) for name, value in vars(experience).items()})
