"""Checks what a workflow returns, so that a mistake fails its task and not the update."""

import math

from deepspeed_rl.types import Experience, ExperienceId
from deepspeed_rl.workflows.workflow import UserValue


def validate_episode(
    result: UserValue, episode_id: ExperienceId, version: int, temperature: float
) -> list[Experience]:
    """Returns a checked copy of a workflow's result, in plain Python values.

    Args:
        result: An experience, or a list of them. Fields that it leaves out are filled in.
        episode_id: The id of the episode's first experience.
        version: The policy version for actions that have none.
        temperature: The run's sampling temperature.

    Raises:
        TypeError: If the result is not made of experiences.
        ValueError: If it is empty, or the fields of an experience do not fit together.
    """
    episode = [result] if isinstance(result, Experience) else result
    is_list = isinstance(episode, list | tuple)
    if episode is None or (is_list and not episode):
        raise ValueError(
            "The workflow returned no experience. "
            "Call the model, and return model.experiences(reward)."
        )
    if not is_list or not all(isinstance(item, Experience) for item in episode):
        raise TypeError(
            f"A workflow returns experiences, such as model.experiences(reward); got {result!r:.80}"
        )

    validated = []
    for step, given in enumerate(episode):
        experience = _normalize(given, episode_id._replace(step=step), version, temperature)
        if given.temperature not in (None, temperature):
            raise ValueError(
                f"An experience has the temperature {given.temperature!r:.20}, "
                f"and the run's is {temperature}."
            )
        _check_lengths(experience)
        experience.info["model_version"] = min(experience.versions, default=version)
        experience.info["use_count"] = 0
        validated.append(experience)
    return validated


def _normalize(
    given: Experience, experience_id: ExperienceId, version: int, temperature: float
) -> Experience:
    tokens = list(map(int, given.tokens))
    action_mask = list(map(bool, given.action_mask)) or [False] * len(tokens)
    num_actions = sum(action_mask)
    reward = None if given.reward is None else _to_finite_float(given.reward, "A reward")
    metrics = {
        name: _to_finite_float(value, f"The metric {name!r}")
        for name, value in given.metrics.items()
    }
    return Experience(
        tokens=tokens,
        action_mask=action_mask,
        logprobs=list(map(float, given.logprobs)) or [math.nan] * num_actions,
        versions=list(map(int, given.versions)) or [version] * num_actions,
        finish_reason=given.finish_reason,
        reward=reward,
        id=experience_id,
        metrics=metrics,
        info=dict(given.info),
        turn_lengths=list(given.turn_lengths) or [num_actions],
        turn_rewards=[_to_finite_float(value, "A reward") for value in given.turn_rewards],
        temperature=temperature,
        routes=bytes(given.routes),
        images=list(given.images),
        sampling_masks=bytes(given.sampling_masks),
    )


def _to_finite_float(value: UserValue, description: str) -> float:
    if not hasattr(value, "__float__") or not math.isfinite(value):
        raise ValueError(f"{description} must be a finite number; got {value!r:.80}")
    return float(value)


def _check_lengths(experience: Experience) -> None:
    action_mask = experience.action_mask
    num_tokens = len(experience.tokens)
    if len(action_mask) != num_tokens or any(action_mask[:1]):
        raise ValueError(
            "An experience's action_mask needs one entry a token, "
            "and the first token cannot be an action."
        )
    num_actions = sum(action_mask)
    lengths = len(experience.logprobs), len(experience.versions), sum(experience.turn_lengths)
    if any(length != num_actions for length in lengths):
        raise ValueError(
            "An experience's logprobs, versions and turn_lengths must each cover "
            f"its {num_actions} actions."
        )
    if any(image.end >= num_tokens for image in experience.images):
        raise ValueError("An experience's tokens were cut within one of its images.")
    num_rewards = len(experience.turn_rewards)
    num_turns = len(experience.turn_lengths)
    if num_rewards not in (0, num_turns):
        raise ValueError(f"An experience has {num_rewards} turn_rewards for {num_turns} turns.")
