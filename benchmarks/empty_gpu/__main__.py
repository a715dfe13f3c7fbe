"""Trains real-size workloads on torch's CUDA build, over a GPU whose kernels do nothing.

python benchmarks/empty_gpu [--workloads standard ... | all] [--cards H100 ... | all]
                            [--stages 2 3] [--set KEY=VALUE] [--kernels]

It shows crashes, fallbacks, memory, launches, waits, bytes, operations and the host's CPU time. It
shows nothing of a kernel's results or speed. tally.py says how bytes and operations are counted.
"""

import argparse
import itertools
import subprocess
import sys

from cards import CARDS
from environment import make_environment
from runs import (
    GIB,
    WORKLOADS,
    Job,
    Result,
    Run,
    add_up,
    group_counts,
    print_kernels_without_formula,
    print_table,
    train_alone,
)

PLAN_MARGIN = 1.15


def find_faults(result: Result, allowed: list[str]) -> list[str]:
    faults = [
        warning for warning in result["warnings"] if not any(text in warning for text in allowed)
    ]
    if result["illegal_calls"]:
        faults.append(f"{result['illegal_calls']} calls were illegal during capture.")
    ratio = result["planned_peak"] / max(result["peaks"].values())
    if not 1 <= ratio <= PLAN_MARGIN:
        faults.append(f"The plan is {ratio:.3f} times the peak, outside 1 to {PLAN_MARGIN}.")
    return faults


def format_result(result: Result) -> dict[str, str]:
    cells = {}
    for phase in "rollout", "update":
        counts = result["counts"][phase]
        cells[f"{phase}: launches"] = f"{counts['launches']:,}"
        cells[f"{phase}: waits"] = f"{counts['waits']:,}"
        cells[f"{phase}: host, CPU s"] = f"{counts['seconds']:.2f}"
    for phase in "update", "decode step":
        cells[f"{phase}: cuBLAS calls"] = f"{add_up(result, phase, 'cublas_calls'):,}"
        cells[f"{phase}: GB"] = f"{add_up(result, phase, 'bytes') / 1e9:,.2f}"
        cells[f"{phase}: TFLOP"] = f"{add_up(result, phase, 'operations') / 1e12:,.3f}"
    peak = max(result["peaks"].values())
    return cells | {
        "decode step: launches": f"{result['decode_kernels']:,}",
        "peak, GiB": f"{peak / GIB:.1f}",
        "plan, GiB": f"{result['planned_peak'] / GIB:.1f}",
        "plan / peak": f"{result['planned_peak'] / peak:.2f}",
        "with torch's cache, GiB": f"{result['card_peak'] / GIB:.1f}",
        "warnings": " ".join(result["warnings"]),
    }


def print_kernels(run: Run, result: Result, limit: int) -> None:
    """Lists where each phase has the most launches, waits and bytes."""
    listings = [
        ("launches", ["kernel"]),
        ("launches", ["site"]),
        ("waits", ["kernel", "site"]),
        ("bytes", ["kernel", "site"]),
    ]
    for phase, (count, keys) in itertools.product(result["kernels"], listings):
        groups = group_counts(result, phase, *keys)
        largest = sorted(groups.items(), key=lambda group: -group[1][count])[:limit]
        rows = [
            dict(zip(keys, (name[:100] for name in names), strict=True))
            | {
                "launches": f"{counts['launches']:,}",
                "cuBLAS calls": f"{counts['cublas_calls']:,}",
                "waits": f"{counts['waits']:,}",
                "GB": f"{counts['bytes'] / 1e9:,.2f}",
                "TFLOP": f"{counts['operations'] / 1e12:,.3f}",
            }
            for names, counts in largest
            if counts[count]
        ]
        if rows:
            print(f"\n{run}, {phase}: {add_up(result, phase, count):,} {count} when traced")
            print_table(rows)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workloads", nargs="+", choices=[*WORKLOADS, "all"], default=["standard"])
    parser.add_argument("--cards", nargs="+", choices=[*CARDS, "all"], default=["H100"])
    parser.add_argument(
        "--stages", nargs="+", type=int, choices=range(4), default=[2], help="ZeRO stages"
    )
    parser.add_argument(
        "--steps",
        type=int,
        default=3,
        help="counts are the last one's, and times the median of all but the first",
    )
    parser.add_argument(
        "--kernels",
        type=int,
        nargs="?",
        const=20,
        metavar="ROWS",
        help="list the counts by kernel and call site",
    )
    parser.add_argument(
        "--set", nargs="+", default=[], metavar="KEY=VALUE", help="settings, as for train.py"
    )
    parser.add_argument(
        "--allow",
        nargs="+",
        default=[],
        metavar="TEXT",
        help="a warning with this text is no fault",
    )
    parser.add_argument(
        "--python",
        nargs=argparse.REMAINDER,
        help="runs Python with these arguments on the first card",
    )
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    workloads = list(WORKLOADS) if "all" in args.workloads else args.workloads
    cards = list(CARDS) if "all" in args.cards else args.cards
    if args.python:
        sys.exit(
            subprocess.run(
                [sys.executable, *args.python], env=make_environment(cards[0])
            ).returncode
        )

    results = {}
    faults = []
    for run in itertools.starmap(Run, itertools.product(workloads, cards, args.stages)):
        result = train_alone(Job(run, args.steps, args.set))
        if result is None:
            faults.append(f"{run}: It has crashed.")
            continue
        results[run] = result
        if args.kernels:
            print_kernels(run, result, args.kernels)
        faults += [f"{run}: {fault}" for fault in find_faults(result, args.allow)]
    print("On the empty GPU, whose kernels do nothing. Times are the host's alone.")
    print_table([{"": str(run)} | format_result(result) for run, result in results.items()])
    print_kernels_without_formula(list(results.values()))
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
