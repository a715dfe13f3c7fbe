import pytest
import tiny


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_engine_follows_a_users_deepspeed_engine(ranks):
    result = tiny.launch(ranks, "tests/programs/own_trainer.py")
    tiny.assert_succeeded(result)
    assert result.stdout.count("all stages passed") == ranks
