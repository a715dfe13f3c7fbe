"""Says in words why a built-in function gave its score. The text never has the right answer."""

from deepspeed_rl.rewards.builtin import read_given_answer
from deepspeed_rl.rewards.replies import decode_full_reply
from deepspeed_rl.rewards.scorer import Sample
from deepspeed_rl.tokenization.vocabulary import Vocabulary

_MAX_QUOTED_CHARACTERS = 200

# These rewards read an answer, and say this if the reply has none.
_WITHOUT_ANSWER = {
    "last_number": "No final number was found in the reply.",
    "gsm8k": "No number was found after #### in the reply.",
    "exact_match": "The reply has no answer.",
    "boxed": "The reply has no answer in \\boxed{}.",
    "math": "No right answer was found in the reply, which has none in \\boxed{}.",
}
# These have one text for a score of 0, and one for 1.
_BY_SCORE = {
    "contains": ("The reply does not contain the answer.", "The reply contains the answer."),
    "format": (
        "The reply must be <think>...</think> and then <answer>...</answer>, with nothing else.",
        "The reply has the right format.",
    ),
}
EXPLAINED_REWARDS = (*_WITHOUT_ANSWER, *_BY_SCORE)


def explain_score(name: str, vocabulary: Vocabulary, sample: Sample, score: float) -> str:
    """Returns the feedback of the reward `name`, which is one of `EXPLAINED_REWARDS`."""
    if name in _BY_SCORE:
        return _BY_SCORE[name][bool(score)]
    answer = read_given_answer(decode_full_reply(sample, vocabulary), name)
    if not answer:
        return "The answer is right." if score else _WITHOUT_ANSWER[name]
    if len(answer) > _MAX_QUOTED_CHARACTERS:
        answer = f"{answer[:_MAX_QUOTED_CHARACTERS]}..."
    return f"The answer {answer} is {'right' if score else 'wrong'}."
