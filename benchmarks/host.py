"""The host's own work in a standard step, during which a GPU would wait. Times are in milliseconds.

python benchmarks/host.py [--steps 9]

A minute model stands in, and its time is taken out. The other ranks' experiences are copies of this rank's.
"""

import argparse
import functools
import pickle
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from step import setting
from workloads import WORKLOADS, machine, print_table

from deepspeed_rl import Callback, Trainer
from deepspeed_rl.rollout import decoder, hybrid
from deepspeed_rl.training import loop
from deepspeed_rl.training.heap import sparing_old_objects
from deepspeed_rl.training.memory import MOST_TOKENS
from deepspeed_rl.training.step_data import StepData

WORKLOAD = "tiny-standard"


class ModelClock(Callback):
    def __init__(self) -> None:
        self._seconds = 0.0

    def timing(self, function: Callable[..., None]) -> Callable[..., None]:
        def timed(*arguments: Any) -> None:
            start = time.perf_counter()
            function(*arguments)
            self._seconds += time.perf_counter() - start

        return timed

    def on_step(self, state: Any) -> None:
        state.log({"host": state.metrics["time/rollout"] - self._seconds})
        self._seconds = 0.0


def plan_update(share: bytes, ranks: int, settings: Any) -> float:
    """From the exchanged bytes to this rank's micro-batches."""
    with patch("torch.distributed.get_world_size", return_value=ranks), sparing_old_objects():
        start = time.perf_counter()
        groups = [group for _ in range(ranks) for group in pickle.loads(share)]
        loop.step_metrics(groups, [], [], 0)
        data = StepData([group.episodes for group in groups], 0, torch.device("cpu"))
        data.rollouts(settings, WORKLOADS[WORKLOAD].new_tokens)
        data.micro_batches(list(range(len(data.sequences))), MOST_TOKENS["cuda"], None, is_packed=True)
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=9, help="timed steps, after two to warm up")
    (config, objects), clock = setting(WORKLOAD, 2 + parser.parse_args().steps), ModelClock()
    with (
        tempfile.TemporaryDirectory() as config["rl"]["output_dir"],
        patch.object(decoder.Decoder, "burst", property(lambda _: decoder.GPU_BURST, lambda *_: None), create=True),
        patch.object(decoder._Batch, "step", clock.timing(decoder._Batch.step)),
        patch.object(hybrid, "prefill", clock.timing(hybrid.prefill)),
        patch.object(loop, "step_metrics", wraps=loop.step_metrics) as metrics,
    ):
        trainer = Trainer(config, **objects, callbacks=[clock])
        history = trainer.train()[2:]
    share = pickle.dumps([group._replace(task=None) for group in metrics.call_args.args[0]])
    plan = functools.partial(plan_update, share, settings=trainer._job.algorithm.settings)
    rows = {"a rollout": statistics.fmean(step["host"] for step in history)}
    rows |= {f"planning the update, ranks: {ranks}": min(plan(ranks) for _ in range(3)) for ranks in (1, 8, 64)}
    print("On", machine())
    print_table({name: {"ms": 1000 * seconds} for name, seconds in rows.items()})


if __name__ == "__main__":
    main()
