"""Prints the targets for the host's speed, with another commit measured beside this checkout.

python benchmarks/empty_gpu/table.py [--against 1555cde] [--cases standard ...] [--reuse]
python benchmarks/empty_gpu/table.py --growth

Everything runs on the empty GPU, as an H100. The command fails if a target is missed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from environment import CACHE, ROOT, make_environment
from runs import (
    GIB,
    Job,
    Result,
    Run,
    add_up,
    print_kernels_without_formula,
    print_table,
    train_alone,
    train_in_turns,
)

CARD = "H100"
EXPERT_LAYERS = 4
GROWTH = 10
TIME_NOISE = 1.25  # Two runs' CPU times can differ by this factor without a cause.


class Figure(NamedTuple):
    name: str
    read: Callable[[Result], float]
    format: str = ",.0f"


def _count(phase: str, count: str) -> Figure:
    return Figure(f"{phase}: {count}", lambda result: result["counts"][phase][count])


def _time(phase: str) -> Figure:
    return Figure(f"{phase}: host, CPU s", _count(phase, "seconds").read, ".3f")


def _traced(phase: str, count: str, label: str, unit: float = 1, format: str = ",.0f") -> Figure:
    return Figure(f"{phase}: {label}", lambda result: add_up(result, phase, count) / unit, format)


ROLLOUT_TIME = _time("rollout")
UPDATE_TIME = _time("update")
TIMES = [ROLLOUT_TIME, UPDATE_TIME]
UPDATE_LAUNCHES = _count("update", "launches")
UPDATE_WAITS = _count("update", "waits")
COUNTS = [_count("rollout", "launches"), _count("rollout", "waits"), UPDATE_LAUNCHES, UPDATE_WAITS]
KERNELS_A_LAYER = Figure(
    "decode step: launches, over its layers",
    lambda result: result["decode_kernels"] / EXPERT_LAYERS,
    ".1f",
)
COSTS = [
    *COUNTS,
    *TIMES,
    _traced("update", "cublas_calls", "cuBLAS calls"),
    _traced("update", "bytes", "GB", 1e9),
    _traced("update", "operations", "TFLOP", 1e12),
    Figure("decode step: launches", lambda result: result["decode_kernels"]),
    _traced("decode step", "cublas_calls", "cuBLAS calls"),
    _traced("decode step", "bytes", "GB", 1e9, ".2f"),
    _traced("decode step", "operations", "TFLOP", 1e12, ".3f"),
    Figure("peak, GiB", lambda result: max(result["peaks"].values()) / GIB, ".1f"),
]
# What the process and the model take is left out, or it would hide what grows.
ADDED_MEMORY = [
    Figure(
        "device memory beyond loading, GiB",
        lambda result: (max(result["peaks"].values()) - result["peaks"]["loading"]) / GIB,
        ".1f",
    ),
    Figure("host memory beyond loading, MiB", lambda result: result["host_growth"] / 2**20),
]


class Case(NamedTuple):
    """Each target is the most that a figure may be. For a time, it is a share of the other's."""

    run: Run
    steps: int
    targets: dict[Figure, float]

    @property
    def is_timed(self) -> bool:
        return any(figure in TIMES for figure in self.targets)


# DeepSpeed's waits are steady from the third step on. The slowest case comes first.
CASES = {
    "recurrent": Case(Run("recurrent", CARD, 2), 2, {UPDATE_LAUNCHES: 60_000}),
    "standard": Case(
        Run("standard", CARD, 2), 8, {UPDATE_LAUNCHES: 20_000, UPDATE_TIME: 0.5, ROLLOUT_TIME: 0.5}
    ),
    "zero3": Case(Run("standard", CARD, 3), 3, {UPDATE_WAITS: 60}),
    "experts": Case(Run("experts", CARD, 2), 3, {UPDATE_LAUNCHES: 9_000, KERNELS_A_LAYER: 16}),
}


def check_out(commit: str) -> Path:
    """Returns a folder in the cache that has the commit's files."""
    name = subprocess.check_output(
        ["git", "rev-parse", "--verify", "--short=12", f"{commit}^{{commit}}"], cwd=ROOT, text=True
    ).strip()
    folder = CACHE / "commits" / name
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        archive = subprocess.check_output(["git", "archive", name], cwd=ROOT)
        unfinished = tempfile.mkdtemp(dir=folder.parent)
        subprocess.run(["tar", "-x", "-C", unfinished], input=archive, check=True)
        Path(unfinished).rename(folder)
    return folder


def require(result: Result | None) -> Result:
    if result is None:
        sys.exit("A run has crashed, with the error above.")
    return result


def count_case(name: str, root: Path, reuses: bool) -> Result:
    case = CASES[name]
    job = Job(case.run, case.steps, root=root)
    stored = job.log.with_suffix(".json")
    if reuses and root != ROOT and stored.exists():
        return json.loads(stored.read_text()) | {"is_stored": True}
    return require(train_alone(job))


def measure_cases(names: list[str], other: Path, reuses: bool) -> dict[str, list[Result]]:
    """Returns each case's result for the other commit, and then this checkout's."""
    results = {}
    for name in names:
        case = CASES[name]
        if case.is_timed:
            jobs = [Job(case.run, case.steps, root=root) for root in (other, ROOT)]
            results[name] = list(map(require, train_in_turns(*jobs)))
    with ThreadPoolExecutor(2) as pool:
        futures = {
            name: [pool.submit(count_case, name, root, reuses) for root in (other, ROOT)]
            for name in names
            if name not in results
        }
    return results | {name: [each.result() for each in pair] for name, pair in futures.items()}


def show_targets(commit: str, results: dict[str, list[Result]]) -> bool:
    """Returns True if all targets are met."""
    rows = []
    for name, (theirs, ours) in results.items():
        for figure, target in CASES[name].targets.items():
            limit = target * figure.read(theirs) if figure in TIMES else target
            rows.append(
                {
                    "": f"{CASES[name].run}; {figure.name}",
                    commit: format(figure.read(theirs), figure.format),
                    "now": format(figure.read(ours), figure.format),
                    "target": format(limit, figure.format),
                    "met": "yes" if figure.read(ours) <= limit else "no",
                }
            )
    print_table(rows)
    return all(row["met"] == "yes" for row in rows)


def show_costs(commit: str, results: dict[str, list[Result]]) -> None:
    def format_cell(figure: Figure, result: Result) -> str:
        if result.get("is_stored") and figure in TIMES:
            return "not run"
        return format(figure.read(result), figure.format)

    rows = []
    for figure in COSTS:
        cells = {f"{commit} → now": figure.name}
        for name, pair in results.items():
            cells[name] = " → ".join(format_cell(figure, result) for result in pair)
        rows.append(cells)
    print_table(rows)
    print_kernels_without_formula([result for pair in results.values() for result in pair])
    for name, (theirs, ours) in results.items():
        if theirs.get("is_stored"):
            print(f"{name}: The counts of {commit} are from an earlier run.")
        for warning in ours["warnings"]:
            print(f"{name}: {warning}")


def show_growth() -> bool:
    """Returns True if nothing grows faster than the samples."""
    run = CASES["standard"].run
    jobs = [Job(run, 3, scale=scale, traces=False) for scale in (1, GROWTH)]
    small, large = map(require, train_in_turns(*jobs))
    rows = []
    for figure in *COUNTS, *TIMES, *ADDED_MEMORY:
        limit = GROWTH * TIME_NOISE if figure in TIMES else GROWTH
        ratio = figure.read(large) / figure.read(small)
        rows.append(
            {
                str(run): figure.name,
                "its samples": format(figure.read(small), figure.format),
                f"{GROWTH} times as many": format(figure.read(large), figure.format),
                "ratio": f"{ratio:.1f}",
                "limit": f"{limit:g}",
                "met": "yes" if ratio <= limit else "no",
            }
        )
    print_table(rows)
    return all(row["met"] == "yes" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--against", default="1555cde", metavar="COMMIT")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument(
        "--reuse",
        action="store_true",
        help="where no target is a time, take the other commit's counts from an earlier run",
    )
    parser.add_argument(
        "--growth",
        action="store_true",
        help=f"instead, run this checkout beside itself with {GROWTH} times the samples",
    )
    args = parser.parse_args()
    make_environment(CARD)  # This installs and builds, which two runs must not do at once.
    print("On the empty GPU, whose kernels do nothing. Times are the host's alone.")
    if args.growth:
        are_met = show_growth()
    else:
        results = measure_cases(args.cases, check_out(args.against), args.reuse)
        are_met = show_targets(args.against, results)
        print()
        show_costs(args.against, results)
    if not are_met:
        sys.exit("A target is missed.")


if __name__ == "__main__":
    main()
