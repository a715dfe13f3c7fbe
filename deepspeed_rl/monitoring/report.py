"""Renders report.html, a single page without scripts.

Models and data write much of its text. The template escapes every value, and the page's content
security policy forbids scripts and requests as well.
"""

import functools
import itertools
import json
import math
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from deepspeed_rl.errors import printable, warn_once
from deepspeed_rl.monitoring.charts import Chart, build_chart
from deepspeed_rl.monitoring.logs import History, Metrics, StepLog
from deepspeed_rl.monitoring.report_groups import ReportGroup, build_report_groups
from deepspeed_rl.redaction import hide_arguments, scrub

# The report shows the samples of this many steps, unless `rl.report.steps` chooses others.
DEFAULT_STEP_COUNT = 5
MAX_TEXT_CHARACTERS = 6000

# This maps the title of each main chart to the pattern of its metrics.
MAIN_CHARTS = {
    "Reward": r"reward/(?!timeouts)[^/]+|source/[^/]+/reward",
    "Evaluation": r"eval/(.+/)?(?<!/reward/)reward|eval/pass@\d+",
    "Loss": r"loss|eval/loss",
    "Response length": r"response/length",
    "Entropy": r"entropy",
    "KL": r"kl|kl/teacher|divergence",
    "Sampler gap": r"logprob_gap",
    "Gradient norm": r"(value/)?grad_norm",
    "Wasted samples": r"response/(truncated|failed)|groups/no_signal",
    "Seconds a step": r"time/(step|rollout|train|floor)",
}
EMPTY_CHART_HINTS = {
    "Evaluation": "Set rl.data.eval to evaluate.",
    "KL": "Without rl.algorithm.kl_coef there is no reference model.",
}
PHASE_METRICS = {
    "rollout": "time/rollout",
    "update": "time/train",
    "evaluation": "time/eval",
    "checkpoints": "time/save",
    "flips": "time/flip",
}
_SCORER_METRIC = re.compile(r"reward/(?!timeouts|mean)[^/]+")


def render_report(
    config: Mapping[str, Any],
    status: str,
    history: History,
    warnings: Sequence[str],
    samples: StepLog,
    eval_samples: StepLog,
) -> str:
    """Returns the HTML of the report.

    Args:
        config: The resolved config.
        status: The state of the run, such as "running".
        history: The metrics of every step so far.
        warnings: The health warnings so far.
        samples: The log of training samples.
        eval_samples: The log of evaluation samples.
    """
    latest_metrics: Metrics = {}
    for row in history:
        latest_metrics.update(row)
    groups_by_step = {}
    for step in _choose_shown_steps(samples.steps, config["rl"]):
        groups_by_step[step] = build_report_groups(samples.read([step]))
    return _load_template().render(
        rl=config["rl"],
        config=scrub(json.dumps(hide_arguments(config), indent=2)),
        status=status,
        warnings=warnings,
        written=time.strftime("%Y-%m-%d %H:%M:%S %Z"),
        latest=latest_metrics,
        charts=_build_main_charts(history),
        other_charts=_build_other_charts(history),
        empty_chart_hints=EMPTY_CHART_HINTS,
        times=_sum_phase_seconds(history),
        steps=groups_by_step,
        held_out=_track_first_eval_task(eval_samples),
    )


@functools.cache
def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.filters["text"] = _format_text
    environment.filters["number"] = _format_number
    environment.filters["duration"] = _format_duration
    source = Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")
    return environment.from_string(source)


def _format_text(value: object) -> str:
    """Returns any value as printable text. A long text loses its middle."""
    if not isinstance(value, str):
        value = json.dumps(value, ensure_ascii=False)
    text = printable(scrub(value))
    omitted = len(text) - MAX_TEXT_CHARACTERS
    if omitted <= 0:
        return text
    half = MAX_TEXT_CHARACTERS // 2
    return f"{text[:half]}\n[{omitted:,} more characters in samples.jsonl]\n{text[-half:]}"


def _format_number(value: float | None) -> str:
    if value is None or math.isnan(value):
        return "none"
    if abs(value) >= 1000:
        return f"{value:,.0f}"
    return f"{value:.3g}"


def _format_duration(seconds: float) -> str:
    if seconds >= 7200:
        return f"{seconds / 3600:,.1f} h"
    if seconds >= 120:
        return f"{seconds / 60:,.1f} min"
    return f"{seconds:,.1f} s"


def _list_metric_keys(history: History) -> list[str]:
    return list(dict.fromkeys(itertools.chain.from_iterable(history)))


def _get_legend_order(key: str) -> tuple[bool, bool, int]:
    """Sorts the overall reward first, pass@k last, and general metrics before specific ones."""
    return key not in ("reward/mean", "eval/reward"), "pass@" in key, key.count("/")


def _build_main_charts(history: History) -> list[Chart]:
    keys = _list_metric_keys(history)
    scorer_keys = [key for key in keys if _SCORER_METRIC.fullmatch(key)]
    if len(scorer_keys) == 1:
        # The curve of the only scorer would repeat the mean.
        keys = [key for key in keys if key == "reward/mean" or not key.startswith("reward/")]
    charts = []
    for title, pattern in MAIN_CHARTS.items():
        chart_keys = [key for key in keys if re.fullmatch(pattern, key)]
        chart_keys.sort(key=_get_legend_order)
        charts.append(build_chart(title, chart_keys, history))
    return charts


def _build_other_charts(history: History) -> list[Chart]:
    """Returns one chart for each metric that belongs to no main chart."""
    charts = []
    for key in sorted(_list_metric_keys(history)):
        if key == "step" or any(re.fullmatch(pattern, key) for pattern in MAIN_CHARTS.values()):
            continue
        chart = build_chart(key, [key], history)
        if chart.curves:
            charts.append(chart)
    return charts


def _sum_phase_seconds(history: History) -> dict[str, float]:
    totals = {}
    for phase, key in PHASE_METRICS.items():
        totals[phase] = sum(row.get(key, 0) for row in history)
    # time/rollout includes time/flip.
    totals["rollout"] -= totals["flips"]
    return {phase: seconds for phase, seconds in totals.items() if seconds > 0}


def _choose_evenly_spaced(steps: list[int]) -> list[int]:
    if not steps:
        return []
    intervals = DEFAULT_STEP_COUNT - 1
    indices = [round(i * (len(steps) - 1) / intervals) for i in range(DEFAULT_STEP_COUNT)]
    return sorted({steps[index] for index in indices})


def _choose_shown_steps(logged_steps: list[int], rl: Mapping[str, Any]) -> list[int]:
    """Returns the logged steps that `rl.report.steps` names, or else some evenly spaced ones."""
    requested = rl["report"]["steps"]
    last_logged = max(logged_steps, default=0)
    for step in requested:
        is_upcoming = last_logged < step <= rl["steps"]
        if step not in logged_steps and not is_upcoming:
            warn_once(f"rl.report.steps: samples.jsonl has no step {step}.")
            break
    return sorted(set(requested) & set(logged_steps)) or _choose_evenly_spaced(logged_steps)


def _track_first_eval_task(eval_samples: StepLog) -> dict[int, ReportGroup]:
    """Returns the group of the first evaluation task at several steps, to show how it changes."""
    groups_by_step = {}
    for step in _choose_evenly_spaced(eval_samples.steps):
        rows = [row for row in eval_samples.read([step]) if row["task"] == 0]
        if rows:
            groups_by_step[step] = build_report_groups(rows)[0]
    return groups_by_step
