"""Trains one workload in a process that has the empty GPU, and writes its counts as JSON.

Times and memory are from steps in which nothing is traced. One more step follows under a `Tally`.
"""

import argparse
import contextlib
import itertools
import json
import logging
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import psutil
from counters import COUNTERS, PeakMemory
from jobs import make_job, save_teacher
from layouts import HAS_FIRST_LAYOUT, ROLLOUT_METHOD, GraphRecorder, Step
from tally import Tally
from turns import Turns
from values import supply_values
from workloads import WORKLOADS

from deepspeed_rl import Trainer
from deepspeed_rl.config.reading import read_config


class Measured(Exception):
    """Ends the run before it saves the model."""


class Warnings(logging.Handler):
    """Collects the trainer's warnings, but for those about learning, which cannot happen here."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if not record.name.startswith("deepspeed_rl.monitoring"):
            self.messages.append(record.getMessage())


class Phases:
    """Measures the rollout and the update of each step. The first step only warms up.

    Attributes:
        steps: The number of steps that are not traced.
        counts: For each phase, the counts of each step that was not traced.
        kernels: For each phase of the traced step, and for a decode step, the rows of a `Tally`.
        peaks: The most bytes on the device in each phase.
        host_bytes: What the process has had in the host's memory at the end of each phase.
        decode_kernels: The launches in the largest graph of a decode step.
    """

    def __init__(self, steps: int, traces: bool, turns: Turns | None) -> None:
        self.counts: dict[str, list[dict[str, float]]] = defaultdict(list)
        self.kernels: dict[str, list[dict[str, Any]]] = {}
        self.peaks: dict[str, int] = {}
        self.host_bytes: list[int] = []
        self.decode_kernels = 0
        self.steps = steps
        self._traces = traces
        self._turns = turns
        self._memory = PeakMemory()
        self._tally = Tally()
        self._is_tracing = False
        self._before = self._read_counters()
        self._watch_steps()
        self._watch_rollouts()
        self._watch_captures()

    def summarize(self, phase: str) -> dict[str, float]:
        """Returns the last step's counts, with the median time."""
        steady = self.counts[phase][1:] or self.counts[phase]
        return steady[-1] | {"seconds": statistics.median(each["seconds"] for each in steady)}

    def _watch_steps(self) -> None:
        run = Step.run

        def run_and_measure(*args: Any, **kwargs: Any) -> Any:
            finished = len(self.counts["update"])
            if self._turns and finished:
                self._turns.pass_and_wait()
                if finished == self.steps:
                    self._turns.close()
            self._end_phase("between steps" if finished else "loading")
            self._is_tracing = finished == self.steps
            if self._is_tracing and not self._traces:
                raise Measured
            with self._tally.counting() if self._is_tracing else contextlib.nullcontext():
                groups = run(*args, **kwargs)
            self._end_phase("update")
            if self._is_tracing:
                raise Measured
            return groups

        Step.run = run_and_measure

    def _watch_rollouts(self) -> None:
        roll_out = getattr(*ROLLOUT_METHOD)

        def roll_out_and_measure(collector: Any) -> Any:
            batch = roll_out(collector)
            self._end_phase("rollout")
            return batch

        setattr(*ROLLOUT_METHOD, roll_out_and_measure)

    def _watch_captures(self) -> None:
        capture = GraphRecorder.capture

        def capture_and_count(recorder: GraphRecorder, step: Any) -> Any:
            before = COUNTERS.captured_launches
            replay = capture(recorder, step)
            size = COUNTERS.captured_launches - before
            self._memory.count_graph_pools()
            if not self._is_tracing:
                self.decode_kernels = max(self.decode_kernels, size)
                self._trace_decode_step(step)
            return replay

        GraphRecorder.capture = capture_and_count

    def _trace_decode_step(self, step: Any) -> None:
        """Keeps the counts of the step with the most operations, which has the largest batch."""
        self._add_peak("capture")
        with self._tally.counting():
            step()
        self._memory.take()  # This step ran beside its graph's pool, as no real one does.
        self.kernels["decode step"] = max(
            self._tally.take(),
            self.kernels.get("decode step", []),
            key=lambda rows: sum(row.get("operations", 0) for row in rows),
        )

    def _read_counters(self) -> dict[str, float]:
        return {
            "launches": COUNTERS.launches,
            "waits": COUNTERS.waits,
            # This is the CPU time of all threads, so other processes on the machine add little.
            "seconds": time.process_time() - self._memory.seconds,
        }

    def _add_peak(self, phase: str) -> None:
        self.peaks[phase] = max(self.peaks.get(phase, 0), self._memory.take())

    def _end_phase(self, phase: str) -> None:
        if self._is_tracing:
            self.kernels[phase] = self._tally.take()
            return
        now = self._read_counters()
        self.counts[phase].append({key: now[key] - self._before[key] for key in now})
        self._add_peak(phase)
        self.host_bytes.append(psutil.Process().memory_info().rss)
        self._before = self._read_counters()


def record_plans() -> list[Any]:
    """Returns a list that gets the memory plan which the run makes."""
    from deepspeed_rl.trainer.setup.job import Job

    plans = []
    make_plan = Job.plan_memory

    def make_and_keep(job: Job, **options: Any) -> Any:
        plans.append(make_plan(job, **options))
        return plans[-1]

    Job.plan_memory = make_and_keep
    return plans


def measure(workload: str, overrides: list[str], phases: Phases, folder: Path) -> dict[str, Any]:
    work = WORKLOADS.get(workload)
    supply_values(itertools.cycle(work.lengths()) if work and work.median_new_tokens else None)
    warnings = Warnings()
    logging.getLogger("deepspeed_rl").addHandler(warnings)
    plans = [] if HAS_FIRST_LAYOUT else record_plans()

    config, objects = make_job(
        workload, phases.steps + 1, folder, is_quantized="rl.quantization=nf4" in overrides
    )
    overrides = [save_teacher(each, workload, folder / "teacher") for each in overrides]
    with contextlib.suppress(Measured):
        Trainer(read_config(config, overrides), **objects).train()
    return {
        "counts": {phase: phases.summarize(phase) for phase in ("rollout", "update")},
        "steps": phases.counts,
        "kernels": phases.kernels,
        "host_growth": max(phases.host_bytes) - phases.host_bytes[0],
        "peaks": phases.peaks,
        "planned_peak": plans[0].peak if plans else None,
        "card_peak": COUNTERS.peak_bytes,
        "decode_kernels": phases.decode_kernels,
        "illegal_calls": COUNTERS.illegal_calls,
        "warnings": warnings.messages,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload")
    parser.add_argument("steps", type=int)
    parser.add_argument("result", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--scale", type=int, default=1)
    parser.add_argument("--no-trace", action="store_true")
    parser.add_argument("--turns", type=int, metavar="DESCRIPTOR")
    parser.add_argument("--goes-first", action="store_true")
    args = parser.parse_args()
    if args.scale != 1:
        work = WORKLOADS[args.workload]
        WORKLOADS[args.workload] = work._replace(prompts=args.scale * work.prompts)
    logging.basicConfig(level=logging.WARNING)
    logging.getLogger("deepspeed_rl").setLevel(logging.INFO)
    turns = Turns(args.turns, args.goes_first) if args.turns else None
    phases = Phases(args.steps, not args.no_trace, turns)
    with tempfile.TemporaryDirectory() as folder:
        result = measure(args.workload, args.overrides, phases, Path(folder))
    args.result.write_text(json.dumps(result))


if __name__ == "__main__":
    main()
