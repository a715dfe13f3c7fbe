import math

import pytest
import torch

from deepspeed_rl.algorithms import clipped_loss, group_advantages

NONE = math.nan


def advantages(*groups):
    ids = torch.tensor([i for i, group in enumerate(groups) for _ in group])
    return group_advantages(torch.tensor([float(r) for group in groups for r in group]), ids).tolist()


def test_values_worked_out_by_hand():
    assert advantages([1, 0, 0, 0, 0]) == pytest.approx([1.78885] + [-0.44721] * 4, abs=1e-5)
    assert advantages([1, 0, 1], [0, 0, 0, 0]) == pytest.approx([0.57735, -1.1547, 0.57735, 0, 0, 0, 0], abs=1e-5)
    assert advantages([1, NONE, 0]) == pytest.approx([0.70711, 0, -0.70711], abs=1e-5)


@pytest.mark.parametrize("group", [[0.7] * 8, [1, NONE, 1, 1], [1, NONE, NONE, NONE], [NONE, NONE], [3]])
def test_groups_without_signal_give_exactly_zero(group):
    assert advantages(group) == [0] * len(group)


def test_the_clip_stops_the_gradient_on_one_side():
    logprobs = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.0]).log().requires_grad_()
    loss = clipped_loss(logprobs, torch.zeros(5), torch.tensor([1.0, -1, 1, -1, 2]))
    loss.sum().backward()
    assert loss.tolist() == pytest.approx([-1.2, 1.5, -0.5, 0.8, -2])
    assert logprobs.grad.tolist() == pytest.approx([0, 1.5, -0.5, 0, -2])


def test_a_huge_log_ratio_stays_finite():
    logprobs = torch.zeros(3, requires_grad=True)
    loss = clipped_loss(logprobs, torch.full((3,), -100.0), torch.tensor([1.0, -1, 0])).sum()
    loss.backward()
    assert loss.isfinite() and logprobs.grad.isfinite().all()
