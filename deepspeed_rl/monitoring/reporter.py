"""Sends each step's metrics to the log, the monitors, the terminal and the report."""

import logging
import math
import re
import time
from collections.abc import Mapping
from contextlib import ExitStack
from types import TracebackType
from typing import Any

from tqdm.auto import tqdm

from deepspeed_rl.errors import first_line, warn_once
from deepspeed_rl.monitoring import files
from deepspeed_rl.monitoring.folder import RunFolder
from deepspeed_rl.monitoring.health import HealthMonitor
from deepspeed_rl.monitoring.logs import History, Metrics
from deepspeed_rl.monitoring.monitors import DeepSpeedMonitors
from deepspeed_rl.monitoring.report import render_report

logger = logging.getLogger(__name__)

REPORT_INTERVAL_SECONDS = 20
# Each field of the progress bar has a label, a metric and a number format.
PROGRESS_BAR_FIELDS = (
    ("reward", "reward/mean", ".3f"),
    ("eval", "eval/reward", ".3f"),
    ("eval loss", "eval/loss", ".3f"),
    # Where a run samples, the second of these replaces the first.
    ("tokens/s", "time/tokens_per_s", ",.0f"),
    ("tokens/s", "rollout/tokens_per_s", ",.0f"),
    ("floor", "time/floor_share", ".0%"),
)
# These patterns choose the metrics of the log lines for a step and for an evaluation.
STEP_LINE_METRICS = (
    r"reward/mean|loss|token_accuracy|rewards/(margins|accuracies)"
    r"|response/length|grad_norm|time/(step|tokens_per_s|floor_share)"
)
EVAL_LINE_METRICS = r"eval/(loss|token_accuracy|rewards/(margins|accuracies)|reward|pass@\d+)"


def _has_value(row: Mapping[str, float], key: str) -> bool:
    """A step without rewards, as in distillation, has no mean reward. Any other NaN is shown."""
    return key in row and not (key == "reward/mean" and math.isnan(row[key]))


def _format_metrics(row: Mapping[str, float], pattern: str) -> str:
    fields = []
    for key, value in row.items():
        if re.fullmatch(pattern, key) and _has_value(row, key):
            number = f"{value:.0f}" if key.endswith("_per_s") and value > 99 else f"{value:.4g}"
            fields.append(f"{key.removeprefix('eval/')} {number}")
    return ", ".join(fields)


class Reporter:
    """Reports a run's progress. Only rank 0 has one.

    Args:
        folder: The run's output folder.
        config: The resolved config.
        precision: The name of the training dtype.
        history: The metrics that the folder already holds, if the run is resumed.
        cache_tokens: The KV cache's size, if that limits an episode before the model's context
            does.

    Attributes:
        status: The state of the run, as the report shows it.
    """

    def __init__(
        self,
        folder: RunFolder,
        config: Mapping[str, Any],
        precision: str,
        history: History,
        cache_tokens: int | None = None,
    ) -> None:
        self.status = "running"
        self._folder = folder
        self._config = config
        self._total_steps = config["rl"]["steps"]
        self._history = list(history)
        max_new_tokens = config["rl"]["sampling"]["max_new_tokens"]
        self._health = HealthMonitor(precision, max_new_tokens, self._total_steps, cache_tokens)
        self._bar_fields: dict[str, str] = {}
        self._last_report_time = -math.inf
        # Replaying the history keeps a resumed run from repeating its warnings.
        for row in history:
            self._health.observe(row)
            self._update_bar_fields(row)

    def start(self, step: int, stack: ExitStack) -> None:
        """Opens the monitors and the progress bar. When `stack` closes, the report is written."""
        self._monitors = DeepSpeedMonitors(self._config, self._folder.path, self._folder.run_id)
        # With `disable=None`, tqdm turns itself off when there is no terminal.
        self._bar = tqdm(
            total=self._total_steps, initial=step, unit="step", smoothing=0.1, disable=None
        )
        stack.push(self._close)

    def log(self, row: Metrics, is_new: bool) -> None:
        """Records one step's metrics.

        Args:
            row: The metrics, including `step`.
            is_new: False for the step that a run resumes from, which the monitors and the user have
                seen already.
        """
        self._folder.log_metrics(row)
        self._history.append(row)
        warnings = self._health.observe(row)
        self._update_bar_fields(row)
        if is_new:
            self._monitors.log_metrics(row)
            self._print_step(row, warnings)
        if not self._bar.disable:
            self._advance_bar(row["step"])
        if time.monotonic() - self._last_report_time > REPORT_INTERVAL_SECONDS:
            self.write_report()

    def finish(self, status: str, message: str) -> None:
        """Sets the run's final status, and prints its last message."""
        self.status = status
        self._bar.close()
        logger.info("%s", message)

    def write_report(self) -> None:
        """Writes report.html. A failure only warns, because the report is not worth a run."""
        try:
            page = render_report(
                self._config,
                self.status,
                self._history,
                list(self._health.warnings.values()),
                self._folder.samples,
                self._folder.eval_samples,
            )
            files.write_text(self._folder.path / "report.html", page)
        except Exception as error:
            warn_once(f"report.html could not be written: {error!r}")
        self._last_report_time = time.monotonic()

    def _print_step(self, row: Metrics, warnings: list[str]) -> None:
        step = row["step"]
        for warning in warnings:
            with tqdm.external_write_mode():
                logger.warning("%s", warning)
        # Without a terminal, a log line replaces the progress bar.
        if self._bar.disable and step:
            summary = _format_metrics(row, STEP_LINE_METRICS)
            logger.info("step %d of %d: %s", step, self._total_steps, summary)
        if "time/eval" in row:
            summary = _format_metrics(row, EVAL_LINE_METRICS)
            with tqdm.external_write_mode():
                logger.info("evaluation at step %d: %s", step, summary)

    def _update_bar_fields(self, row: Mapping[str, float]) -> None:
        for label, key, number_format in PROGRESS_BAR_FIELDS:
            if _has_value(row, key):
                self._bar_fields[label] = format(row[key], number_format)

    def _advance_bar(self, step: float) -> None:
        self._bar.set_postfix(self._bar_fields, refresh=False)
        if step > self._bar.n:
            self._bar.update()
        else:
            # The time before the first step must not count towards the bar's rate.
            self._bar.unpause()

    def _close(
        self,
        _error_type: type[BaseException] | None,
        error: BaseException | None,
        _traceback: TracebackType | None,
    ) -> None:
        self._bar.close()
        if error:
            self.status = f"failed: {first_line(error)}"
        self.write_report()
        try:
            self._monitors.close()
        except Exception:
            # The error that ended the run matters more than this one.
            if not error:
                raise
