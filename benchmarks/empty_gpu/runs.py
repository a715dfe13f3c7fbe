"""Starts a workload on the empty GPU, and reads what it has counted."""

import json
import subprocess
import sys
from collections import Counter, defaultdict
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


def train_alone(run: Run, steps: int, overrides: list[str], root: Path = ROOT) -> Result | None:
    """Returns what measure.py has found in a process of its own, or None if that has crashed.

    `root` is the checkout whose trainer and workloads are used.
    """
    environment = make_environment(run.card, root)
    if run.workload != "quick-start":  # no other has anything to fetch
        environment["HF_HUB_OFFLINE"] = "1"
    log = CACHE / "logs" / root.name / f"{run.workload}-{run.card}-{run.stage}.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    result = log.with_suffix(".json")
    settings = [*WORKLOADS[run.workload], f"zero_optimization.stage={run.stage}", *overrides]
    command = [sys.executable, HERE / "measure.py", run.workload, str(steps), result, *settings]
    print(f"{run}: see {log}", file=sys.stderr)
    with log.open("w") as output:
        process = subprocess.run(command, cwd=root, env=environment, stdout=output, stderr=output)
    if process.returncode:
        print(log.read_text()[-2000:], file=sys.stderr)
        return None
    return json.loads(result.read_text())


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
