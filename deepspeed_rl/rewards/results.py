"""Validates what a reward returns, and converts it to `Score`s."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

from deepspeed_rl.rewards.scorer import Sample, Score, ScoringInputError


def _convert_to_python(value: Any) -> Any:
    """Converts a tensor or an array to a list or a number, and leaves other values unchanged."""
    return value.tolist() if hasattr(value, "tolist") else value


def select_numeric_metrics(values: Mapping[str, Any]) -> dict[str, float]:
    """Returns the entries that are finite numbers, since only those can be logged as metrics."""
    metrics = {}
    for name, raw_value in values.items():
        value = _convert_to_python(raw_value)
        if isinstance(value, int | float) and math.isfinite(value):
            metrics[name] = float(value)
    return metrics


def _parse_score(value: Any, logs: Mapping[str, Any], sample: Sample, reward_name: str) -> Score:
    metrics = select_numeric_metrics(logs)
    if value is None:
        return Score(None, metrics)
    is_number = False
    with contextlib.suppress(TypeError, ValueError):
        try:
            if math.isfinite(value):
                return Score(float(value), metrics)
        except OverflowError:
            value = math.inf
        is_number = True
    error = ScoringInputError(
        f"The reward {reward_name} gave {value!r:.80} for a sample of "
        f"{sample.task.source or 'its task'}. Return a finite number, or None where it does not "
        "apply."
    )
    if not is_number:
        raise error
    # A reply can cause this, for example by answering "inf" where a distance is scored.
    return Score.failed(f"it gave {float(value)}", error)


def parse_sample_result(
    result: object, sample: Sample, reward_name: str, logs: dict[str, Any] | None = None
) -> Score:
    """Parses one sample's result: a number, or a dict of `score`, `feedback` and values to log."""
    if not isinstance(result, Mapping):
        return _parse_score(result, logs or {}, sample, reward_name)
    own_logs = {name: logged for name, logged in result.items() if name != "score"}
    score = _parse_score(result.get("score", result), (logs or {}) | own_logs, sample, reward_name)
    feedback = _convert_to_python(result.get("feedback"))
    # A number is logged, as under any other key.
    if feedback is None or isinstance(feedback, int | float):
        return score
    if isinstance(feedback, list | tuple):
        feedback = "\n".join(map(str, feedback))
    return score._replace(feedback=str(feedback))


def parse_batch_result(result: object, samples: Sequence[Sample], reward_name: str) -> list[Score]:
    """Parses a batch's result: a list, a tensor, or OpenRLHF's dict of `rewards` and `extra_logs`.

    Raises:
        ScoringInputError: The result does not hold one number, dict or None for each sample.
    """
    logs = {}
    if isinstance(result, Mapping) and "rewards" in result:
        values = _convert_to_python(result["rewards"])
        if len(samples) == 1 and not isinstance(values, list | tuple):
            values = [values]
        for name, logged in (result.get("extra_logs") or {}).items():
            logs[name] = _convert_to_python(logged)
    else:
        values = _convert_to_python(result)
    if not isinstance(values, list | tuple) or len(values) != len(samples):
        raise ScoringInputError(
            f"The reward {reward_name} must return a list with one number for each of the "
            f"{len(samples)} completions, the first of {samples[0].task.source or 'its task'}; "
            f"got {values!r:.80}."
        )

    scores = []
    for index, sample in enumerate(samples):
        # A logged value is either one for the whole batch, or a list with one for each sample.
        sample_logs = dict(logs)
        for name, logged in logs.items():
            if isinstance(logged, list) and len(logged) == len(samples):
                sample_logs[name] = logged[index]
        scores.append(parse_sample_result(values[index], sample, reward_name, sample_logs))
    return scores
