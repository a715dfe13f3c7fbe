"""The cost of each model that a step runs."""

from typing import NamedTuple

from deepspeed_rl.memory.holdings import Holdings
from deepspeed_rl.speed.model_cost import ModelCost, count_model_cost


class RunCosts(NamedTuple):
    """A model that the run lacks is None."""

    policy: ModelCost
    reference: ModelCost  # The policy's own, unless the reference is another model.
    teacher: ModelCost | None
    critic: ModelCost | None


def count_run_costs(holdings: Holdings) -> RunCosts:
    itemsize = holdings.number_bytes
    is_frozen = bool(holdings.rl.lora)
    policy = count_model_cost(holdings.policy, itemsize, is_frozen, holdings.is_quantized)
    others = {
        name: count_model_cost(shapes, itemsize, is_frozen)
        for name, shapes in holdings.shapes_by_name.items()
        if name != "weights"
    }
    critic = others.get("critic")
    if critic:
        # Its head has a single output.
        critic = critic._replace(head_weights=0)
    reference = others.get("reference", policy)
    own_teachers = {"self": policy, "reference": reference}
    teacher = own_teachers.get(holdings.rl.algorithm.teacher or "", others.get("teacher"))
    return RunCosts(policy, reference, teacher, critic)
