"""The host's share of a standard step: the time for which a GPU would have no work queued, in milliseconds.

python benchmarks/host.py [--steps 9] [--without overlapped_bursts]

A queue stands in for the GPU. It computes nothing, and takes as long as an H100 at the floor would, which leaves the
host the least time to hide in. The other ranks' experiences are copies of this rank's.
"""

import argparse
import functools
import pickle
import statistics
import tempfile
import time
from typing import Any
from unittest.mock import Mock, patch

import torch
from step import setting
from workloads import WORKLOADS, add_tuning_option, machine, print_table, turn_off

from deepspeed_rl import Callback, Trainer
from deepspeed_rl.experience import Experience, Task, episodes_of
from deepspeed_rl.model.memory_plan import MOST_TOKENS
from deepspeed_rl.output.metrics import step_metrics
from deepspeed_rl.rollout import decoder, graphs
from deepspeed_rl.rollout.engines import hybrid
from deepspeed_rl.runtime.memory import sparing_old_objects
from deepspeed_rl.training import collector
from deepspeed_rl.training.learner import Learner
from deepspeed_rl.training.step_data import BatchLimits, StepData
from deepspeed_rl.workflows.results import Group

WORKLOAD = "tiny-standard"
DECODE_STEP, PREFILL = 1.7e-3, 3.3e-6  # seconds; the second for a token


class DeviceQueue(Callback):
    def __init__(self) -> None:
        self._busy = self._free_at = 0.0

    def add(self, seconds: float) -> None:
        self._busy += seconds
        self._free_at = max(self._free_at, time.perf_counter()) + seconds

    def burst_class(self) -> type:
        queue = self

        class Burst(decoder.Burst):
            def __init__(self, *arguments: Any) -> None:
                super().__init__(*arguments)
                self._ends_at = queue._free_at

            def read(self) -> Any:
                time.sleep(max(0.0, self._ends_at - time.perf_counter()))
                return super().read()

        return Burst

    def on_step(self, state: Any) -> None:
        state.log({"idle": state.metrics["time/rollout"] - self._busy})
        self._busy = 0.0


def plan_update(share: bytes, ranks: int, settings: Any) -> float:
    """From the exchanged bytes to this rank's micro-batches."""
    with patch("torch.distributed.get_world_size", return_value=ranks), sparing_old_objects():
        start = time.perf_counter()
        groups = [
            Group(0, Task(), status, episodes_of(map(Experience.from_record, records)))
            for _ in range(ranks)
            for status, records in pickle.loads(share)
        ]
        step_metrics(groups, [], [], 0)
        limits = BatchLimits(torch.device("cpu"), 1, MOST_TOKENS["cuda"])
        data = StepData([group.episodes for group in groups], 0, limits)
        data.rollouts(settings, WORKLOADS[WORKLOAD].new_tokens)
        data.pack(torch.ones(data.actions, dtype=torch.bool), Mock(can_pack=True))
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=9, help="timed steps, after two to warm up")
    add_tuning_option(parser)
    args = parser.parse_args()
    turn_off(args.without)
    (config, objects), device = setting(WORKLOAD, 2 + args.steps), DeviceQueue()
    config["rl"]["rollout"] = {"compile": False}
    with (
        tempfile.TemporaryDirectory() as config["rl"]["output_dir"],
        patch.object(graphs, "can_capture", return_value=True),
        patch.object(graphs, "GraphRecorder") as recorder,
        patch.object(decoder, "Burst", device.burst_class()),
        patch.object(hybrid, "prefill", lambda _, parts, __: device.add(sum(len(p.tokens) for p in parts) * PREFILL)),
        patch.object(Learner, "update"),
        patch.object(StepData, "pack", return_value=[]),
        patch.object(collector, "step_metrics", wraps=step_metrics) as metrics,
    ):
        recorder().capture.return_value = lambda: device.add(DECODE_STEP)
        trainer = Trainer(config, **objects, callbacks=[device])
        history = trainer.train()[2:]
    groups = metrics.call_args.args[0]
    share = pickle.dumps([(group.status, [each.to_record() for (each,) in group.episodes]) for group in groups])
    plan = functools.partial(plan_update, share, settings=trainer._job.algorithm.settings)
    rows = {"a rollout": statistics.median(row["idle"] for row in history)}
    rows |= {f"planning the update, ranks: {ranks}": min(plan(ranks) for _ in range(3)) for ranks in (1, 8, 64)}
    print("On", machine())
    print_table({name: {"ms": 1000 * seconds} for name, seconds in rows.items()})


if __name__ == "__main__":
    main()
