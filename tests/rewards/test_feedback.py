"""The text that a reward gives beside its score."""

import pytest

from deepspeed_rl import Experience, Task
from deepspeed_rl.rewards.factory import RewardContext
from deepspeed_rl.rewards.reward import Reward
from deepspeed_rl.tokenization.vocabulary import Vocabulary


def grade(tokenizer, reward, reply, explains=True):
    ids = tokenizer.encode(reply)
    experience = Experience([3, *ids], [False] + [True] * len(ids), turn_lengths=[len(ids)])
    context = RewardContext(Vocabulary(tokenizer), explains=explains)
    Reward(reward, context).finalize_rewards([Task("?", "42")], [[experience]], 0)
    return Experience.from_record(experience.to_record())


@pytest.mark.parametrize(
    ("name", "reply", "feedback"),
    [
        ("last_number", "3, so -1,200.50", "The answer -1200.5 is wrong."),
        ("last_number", "<think>1</think>42", "The answer 42 is right."),
        ("last_number", "0", "The answer 0 is wrong."),
        ("last_number", "3/4", "The answer 3/4 is wrong."),
        ("last_number", "<think>42", "No final number was found in the reply."),
        ("gsm8k", "#### 7\n42", "The answer 7 is wrong."),
        ("gsm8k", "42", "No number was found after #### in the reply."),
        ("boxed", "\\boxed{x^{2}} 42", "The answer x^{2} is wrong."),
        ("exact_match", " 42!", "The answer 42! is wrong."),
        ("contains", "142", "The reply contains the answer."),
        ("length_penalty", "42", None),
    ],
)
def test_a_built_in_reward_says_what_it_read(chatml, name, reply, feedback):
    assert grade(chatml, name, reply).feedback.get(name) == feedback
    assert not grade(chatml, name, reply, explains=False).feedback


def test_a_function_gives_feedback_in_a_dict(chatml):
    def trl(completions):
        return [{"score": 0.5, "feedback": f"no {text}", "size": 3} for text in completions]

    def verl(solution_str):
        return {"score": 1, "feedback": ValueError(solution_str)}

    def silent(solution_str):
        return {"score": 0, "feedback": 2}

    experience = grade(chatml, [trl, {"name": verl, "label": "v"}, silent], "{a}", explains=False)
    assert experience.feedback == {"trl": "no {a}", "v": "{a}"}
    assert experience.reward == 1.5
    assert experience.metrics["reward/trl/size"] == 3
    assert experience.metrics["reward/silent/feedback"] == 2
