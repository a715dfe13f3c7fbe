"""What a run prints when Python starts it, and there is no terminal."""

import logging
import math

import pytest

from deepspeed_rl import Trainer
from deepspeed_rl.console import log_to_console
from deepspeed_rl.monitoring.reporter import STEP_LINE_METRICS, _format_metrics

logger = logging.getLogger("deepspeed_rl.trainer")


@pytest.fixture
def remove_handlers(monkeypatch):
    """Removes pytest's own handlers, which it adds only once the test has begun."""
    return lambda: monkeypatch.setattr(logging.getLogger(), "handlers", [])


def test_a_script_prints_a_line_for_each_step(config, capsys, remove_handlers):
    remove_handlers()
    config["rl"] |= {"steps": 2, "reward_workers": 0}
    Trainer(config).train()
    printed = capsys.readouterr().err
    assert printed.count("step 1 of 2: reward/mean") == 1
    assert printed.count("step 2 of 2: reward/mean") == 1
    assert "The trained model is in" in printed
    assert not logging.getLogger("deepspeed_rl").handlers


def test_a_step_without_rewards_has_no_mean_reward_in_its_line():
    row = {"reward/mean": math.nan, "loss": 0.5, "grad_norm": math.nan}
    assert _format_metrics(row, STEP_LINE_METRICS) == "loss 0.5, grad_norm nan"


def test_a_programs_own_handler_gets_the_lines_instead(capsys, caplog):
    with log_to_console():
        logger.info("step %d", 1)
    assert caplog.messages == ["step 1"]
    assert not capsys.readouterr().err


def test_a_level_that_the_program_has_chosen_stays(capsys, caplog, remove_handlers):
    caplog.set_level("WARNING", "deepspeed_rl")
    remove_handlers()
    with log_to_console():
        logger.info("progress")
        logger.warning("a warning\x1b[2J")
    assert capsys.readouterr().err == "a warning\\x1b[2J\n"
