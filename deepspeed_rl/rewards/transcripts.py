"""Turns the tokens of a group's episodes into the transcripts that a judge reads."""

import itertools
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from deepspeed_rl.rewards.scorer import Sample
from deepspeed_rl.tokenization.tags import THINKING_TAGS
from deepspeed_rl.tokenization.vocabulary import Vocabulary

# These are the headings that the judge reads.
_MODEL = "model"
_ENVIRONMENT = "environment"
_NEW_PROMPT = "new prompt that may quote the model"

_TAG_PAIRS = [(re.escape(start), re.escape(end)) for start, end in THINKING_TAGS.items()]
# A template repeats thinking that never ends, so then this matches only the opening tag.
_THINKING = re.compile(
    "|".join(f"{start}(?:(?:(?!{start}).)*?{end})?" for start, end in _TAG_PAIRS), re.DOTALL
)
# Some templates leave empty tags where they have dropped the thinking.
_GAP = re.compile(r"(?:\s|" + "|".join(rf"{start}\s*{end}" for start, end in _TAG_PAIRS) + ")*")


class TranscriptTurn(NamedTuple):
    """A reply of the policy, or all that it was shown between two replies."""

    heading: str
    text: str


Transcript = tuple[TranscriptTurn, ...]


def build_transcripts(
    samples: Sequence[Sample], vocabulary: Vocabulary
) -> tuple[str | None, list[Transcript]]:
    """Returns the prompt that one group's samples share, and what follows it in each of them.

    The prompt is None if it is the task's own. A workflow may have written another, or added tools.
    """
    task = samples[0].task
    if task.workflow is None:
        return None, [
            (TranscriptTurn(_MODEL, vocabulary.text(each.token_ids)),) for each in samples
        ]

    transcripts = [_decode_turns(sample, vocabulary) for sample in samples]
    prompts = [turns[0].text for turns in transcripts]
    shared = _find_shared_lines(prompts)
    rests = []
    for prompt, turns in zip(prompts, transcripts, strict=True):
        own_prompt = prompt.removeprefix(shared)
        # A workflow may have left out the turns whose replies this prompt holds.
        opening = [TranscriptTurn(_NEW_PROMPT, own_prompt)] if own_prompt else []
        rests.append((*opening, *turns[1:]))
    is_tasks_own = all(each.episode[0].prompt_ids == task.prompt_ids for each in samples)
    return None if is_tasks_own else shared, rests


def _decode_turns(sample: Sample, vocabulary: Vocabulary) -> list[TranscriptTurn]:
    """Returns the episode's prompt, and then its replies with what came between them."""
    turns: list[TranscriptTurn] = []
    history = ""
    for sequence in sample.episode:
        prompt_ids = sequence.prompt_ids
        prompt = vocabulary.text(prompt_ids)
        turns.append(_build_prompt_turn(prompt, history))
        history = prompt
        start = len(prompt_ids)
        for is_reply, run in itertools.groupby(sequence.action_mask[start:]):
            end = start + len(list(run))
            text = vocabulary.text(sequence.tokens[start:end])
            turns.append(TranscriptTurn(_MODEL if is_reply else _ENVIRONMENT, text))
            history += text
            start = end
    return turns


def _build_prompt_turn(prompt: str, history: str) -> TranscriptTurn:
    """Returns what a sequence's prompt adds to `history`, the text of the sequence before it.

    A chat template repeats the earlier replies, trimmed or without their thinking. They must not
    pass for the environment's words, or a reply could report its own success.
    """
    start = len(_find_shared_lines([history, prompt]))
    earlier = history[start:]
    for repetition in earlier, _THINKING.sub(" ", earlier):
        added = _remove_repetition(prompt[start:], repetition)
        if added is not None:
            return TranscriptTurn(_ENVIRONMENT, added)
    return TranscriptTurn(_NEW_PROMPT, prompt[start:])


def _remove_repetition(text: str, repetition: str) -> str | None:
    """Returns the rest of a text that starts with `repetition`, apart from gaps, or else None."""
    position = 0
    for word in repetition.split():
        gap = _GAP.match(text, position)
        if not gap or not text.startswith(word, gap.end()):
            return None
        position = gap.end() + len(word)
    return text[position:]


def _find_shared_lines(texts: list[str]) -> str:
    """Returns the start that all texts share. Unless it is a whole text, it ends with a line."""
    shared = os.path.commonprefix(texts)  # noqa: RUF071
    return shared if shared in texts else shared[: shared.rfind("\n") + 1]


def format_transcript(transcript: Transcript, code: str) -> str:
    """Returns the text of a transcript, which must not contain `code`.

    The code stands in each turn's heading, so that a reply cannot write a tool's result.
    """
    if len(transcript) == 1:
        return transcript[0].text
    return "\n".join(f"[{turn.heading} {code}]\n{turn.text}" for turn in transcript)
