"""Starts a workload on the empty GPU, and reads what it has counted."""

import contextlib
import json
import socket
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from environment import CACHE, HERE, ROOT, make_environment

Result = dict[str, Any]

GIB = 2**30
LORA = "rl.lora.r=16"
# The names are those of benchmarks/workloads.py. Each has the settings with which it fits an H100.
WORKLOADS = {
    "quick-start": [],
    "standard": [],
    "standard-7b": [LORA],
    "14b": [LORA, "rl.quantization=nf4", "rl.memory_limit_gb=22"],
    "long-prompt": [],
    "shared-prompt": [],
    "small-batch": [],
    "long-response": [],
    "long-tail": [],
    "recurrent": [],
    "experts": [],
}


class Run(NamedTuple):
    workload: str
    card: str
    stage: int

    def __str__(self) -> str:
        return f"{self.workload}, {self.card}, ZeRO-{self.stage}"


class Job(NamedTuple):
    """A run in a process of its own.

    Attributes:
        root: The checkout whose trainer and workloads are used.
        scale: The factor on the workload's number of prompts.
        traces: If False, no step is traced, so bytes and operations are missing.
    """

    run: Run
    steps: int
    overrides: Sequence[str] = ()
    root: Path = ROOT
    scale: int = 1
    traces: bool = True

    @property
    def log(self) -> Path:
        suffix = f"-x{self.scale}" if self.scale != 1 else ""
        name = f"{self.run.workload}-{self.run.card}-{self.run.stage}{suffix}.log"
        return CACHE / "logs" / self.root.name / name

    def start(self, *options: str, descriptors: Sequence[int] = ()) -> subprocess.Popen[bytes]:
        run = self.run
        environment = make_environment(run.card, self.root)
        if run.workload != "quick-start":  # no other has anything to fetch
            environment["HF_HUB_OFFLINE"] = "1"
        result = self.log.with_suffix(".json")
        command = [sys.executable, HERE / "measure.py", run.workload, str(self.steps), result]
        command += [*WORKLOADS[run.workload], f"zero_optimization.stage={run.stage}"]
        command += [*self.overrides, f"--scale={self.scale}", *options]
        if not self.traces:
            command.append("--no-trace")
        print(f"{run}: see {self.log}", file=sys.stderr)
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("w") as output:
            return subprocess.Popen(
                command,
                cwd=self.root,
                env=environment,
                stdout=output,
                stderr=output,
                pass_fds=descriptors,
            )

    def finish(self, process: subprocess.Popen[bytes]) -> Result | None:
        """Returns what measure.py has found, or None if it has crashed."""
        if process.wait():
            print(self.log.read_text()[-2000:], file=sys.stderr)
            return None
        return json.loads(self.log.with_suffix(".json").read_text())


def train_alone(job: Job) -> Result | None:
    return job.finish(job.start())


def train_in_turns(first: Job, second: Job) -> list[Result | None]:
    """The two start together, and from their second step on only one of them runs at a time."""
    with contextlib.ExitStack() as stack:
        one, other = (stack.enter_context(end).fileno() for end in socket.socketpair())
        first_process = first.start(f"--turns={one}", "--goes-first", descriptors=[one])
        second_process = second.start(f"--turns={other}", descriptors=[other])
    return [first.finish(first_process), second.finish(second_process)]


def add_up(result: Result, phase: str, count: str) -> int:
    """Returns a count of the traced step, such as "bytes", over all kernels of a phase."""
    return sum(row.get(count, 0) for row in result["kernels"].get(phase, []))


def group_counts(result: Result, phase: str, *keys: str) -> dict[tuple[str, ...], Counter[str]]:
    """Returns the counts of a phase for each "kernel", "site", or both."""
    groups: dict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
    for row in result["kernels"].get(phase, []):
        counts = {name: value for name, value in row.items() if isinstance(value, int)}
        groups[tuple(row[key] for key in keys)].update(counts)
    return groups


def print_kernels_without_formula(results: list[Result]) -> None:
    names = {
        row["kernel"]
        for result in results
        for phase in ("update", "decode step")
        for row in result["kernels"].get(phase, [])
        if row.get("without_formula")
    }
    if names:
        print(f"The operations leave out the products in: {', '.join(sorted(names))}.")


def print_table(rows: list[dict[str, str]]) -> None:
    if not rows:
        return
    for cells in [rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)]:
        print(f"| {' | '.join(cells)} |")
