import re

import pytest
import tiny


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_engine_follows_a_users_deepspeed_engine(ranks):
    result = tiny.launch(ranks, "tests/programs/own_trainer.py")
    tiny.assert_succeeded(result)
    assert result.stdout.count("all stages passed") == ranks


def test_the_example_trainer(project):
    assert len((tiny.ROOT / "examples/custom_trainer.py").read_text().splitlines()) < 80
    result = tiny.launch(2, "examples/custom_trainer.py", "--model", project / "model", "--steps", 3, "--lr", 0.01)
    tiny.assert_succeeded(result)
    gaps = re.findall(r"logprob gap (\S+)", result.stdout)
    assert len(gaps) == 3 and all(float(gap) < 1e-4 for gap in gaps)
