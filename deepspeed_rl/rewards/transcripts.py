"""Turns the tokens of a group's episodes into the transcripts that a judge reads."""

import itertools
import os
from collections.abc import Sequence
from typing import NamedTuple

from deepspeed_rl.rewards.scorer import Sample
from deepspeed_rl.tokenization.vocabulary import Vocabulary


class TranscriptTurn(NamedTuple):
    """A reply of the policy, or all that it was shown between two replies."""

    is_reply: bool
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
        return None, [(TranscriptTurn(True, vocabulary.text(each.token_ids)),) for each in samples]

    transcripts = [_decode_turns(sample, vocabulary) for sample in samples]
    prompts = [turns[0].text for turns in transcripts]
    shared = _find_shared_lines(prompts)
    rests = []
    for prompt, turns in zip(prompts, transcripts, strict=True):
        own_prompt = prompt.removeprefix(shared)
        opening = [TranscriptTurn(False, own_prompt)] if own_prompt else []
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
        # A later sequence repeats much of the one before it.
        turns.append(TranscriptTurn(False, prompt[len(_find_shared_lines([history, prompt])) :]))
        history = prompt
        start = len(prompt_ids)
        for is_reply, run in itertools.groupby(sequence.action_mask[start:]):
            end = start + len(list(run))
            text = vocabulary.text(sequence.tokens[start:end])
            turns.append(TranscriptTurn(is_reply, text))
            history += text
            start = end
    return turns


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
    sections = []
    for turn in transcript:
        speaker = "model" if turn.is_reply else "environment"
        sections.append(f"[{speaker} {code}]\n{turn.text}")
    return "\n".join(sections)
