"""Times a workload beside TRL, transformers' `generate`, DeepSpeed's own rollout and the floor.

python benchmarks/compare.py [--workload standard] [--plot speed.png]
"""

import argparse
import importlib.util
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from floor import floor, measure_device
from workloads import ON_GPU, WORKLOADS, machine, print_table, run_alone

Row = dict[str, float]
OURS = "deepspeed_rl"
OURS_SHARDED = "deepspeed_rl, ZeRO-3"
PARTS = "step", "rollout", "update"


def run(script: str, contender: str, workload: str, *options: Any) -> Row:
    """A contender that fails gives NaN for everything."""
    result = run_alone(
        contender, Path(__file__).with_name(script), "--workload", workload, *options
    )
    return defaultdict(lambda: math.nan, result)


def fastest_trl(workload: str) -> Row:
    settings: list[list[Any]] = [[4]] if workload == "long-prompt" else [[8], [16]]
    if not ON_GPU:
        settings = [[8], [8, "--bf16"]] if torch.cpu._is_avx512_bf16_supported() else [[8]]
    runs = [
        run("step.py", "TRL", workload, "--steps", 1, "--trl-micro-batch", *each)
        for each in settings
    ]
    return min(runs, key=lambda row: math.inf if math.isnan(row["step"]) else row["step"])


def peers(workload: str) -> dict[str, Row]:
    """Returns the peers' seconds. TRL is left out unless it is installed."""
    rows = {"TRL": fastest_trl(workload)} if importlib.util.find_spec("trl") else {}
    return rows | {
        "generate": {"rollout": run("rollout.py", "generate", workload)["seconds"]},
        "DeepSpeed's rollout": {"rollout": run("rollout.py", "deepspeed", workload)["seconds"]},
    }


def show(rows: dict[str, Row]) -> None:
    print_table({name: {part: row.get(part) for part in PARTS} for name, row in rows.items()})


def plot(rows: dict[str, Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((10, 2.6), layout="constrained")
    for axes, part in zip(figure.subplots(1, 2), PARTS, strict=False):
        seconds = {
            name: row[part] for name, row in rows.items() if part in row and name != OURS_SHARDED
        }
        colors = ["#2f6fed" if name == OURS else "#9aa3b0" for name in seconds]
        axes.bar_label(axes.barh(list(seconds), list(seconds.values()), color=colors), fmt=" %.3g")
        axes.set(title=f"A {part}", xlabel="seconds")
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(machine(), fontsize=8, color="#5b6470")
    figure.savefig(path, dpi=110)


def main() -> None:
    fixed_lengths = [
        name for name, workload in WORKLOADS.items() if workload.median_new_tokens is None
    ]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--workload", choices=fixed_lengths, default="standard" if ON_GPU else "cpu"
    )
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    rows = {
        OURS: run("step.py", "ZeRO-2", args.workload),
        OURS_SHARDED: run("step.py", "ZeRO-3", args.workload),
    }
    rows |= peers(args.workload)
    bandwidth, flops = measure_device()
    rows["floor"] = floor(WORKLOADS[args.workload], bandwidth, flops)
    print(
        f"{args.workload} on {machine()}; {bandwidth / 1e9:,.0f} GB/s, {flops / 1e9:,.0f} GFLOP/s"
    )
    show(rows)
    if args.plot:
        plot(rows, args.plot)
    if any(math.isnan(row["rollout"]) for row in rows.values()):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
