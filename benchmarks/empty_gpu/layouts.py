"""What the measurements need of the trainer, from this commit or from one with 1555cde's layout."""

from importlib.util import find_spec

HAS_FIRST_LAYOUT = find_spec("deepspeed_rl.training") is not None

if HAS_FIRST_LAYOUT:
    from deepspeed_rl.rollout.decoder import Burst
    from deepspeed_rl.rollout.graphs import GraphRecorder
    from deepspeed_rl.training.collector import Collector
    from deepspeed_rl.training.models import Models
    from deepspeed_rl.training.step import Step

    ROLLOUT_METHOD = Collector, "next_step"
    BURST_OUTPUTS = "_results"
else:
    from deepspeed_rl.rollout.hybrid.decode import Burst
    from deepspeed_rl.rollout.hybrid.graphs import GraphRecorder
    from deepspeed_rl.trainer.collector import RolloutCollector
    from deepspeed_rl.trainer.setup.models import Models
    from deepspeed_rl.trainer.step import Step

    ROLLOUT_METHOD = RolloutCollector, "next_batch"
    BURST_OUTPUTS = "_host_outputs"

__all__ = [
    "BURST_OUTPUTS",
    "HAS_FIRST_LAYOUT",
    "ROLLOUT_METHOD",
    "Burst",
    "GraphRecorder",
    "Models",
    "Step",
]
