"""Measures every speed and memory target on one GPU, in one run, and prints which are met.

python benchmarks/targets.py [--plot docs/speed.png]

Without a GPU it runs a tiny workload in the place of each, which checks the script and says nothing of the targets.
"""

import argparse
import math
import subprocess
import threading
from pathlib import Path
from typing import Any

import torch
from compare import OURS, OURS_SHARDED, contenders, fastest_trl, plot, run, show
from floor import floor, measure_device, weight_bytes
from workloads import ON_GPU, WORKLOADS, machine, print_table


def name_of(workload: str) -> str:
    return workload if ON_GPU else "tiny"


def peak_gb(workload: str, limit_gb: float) -> float:
    """What the driver has handed out, which counts the KV cache and CUDA's own share too."""
    readings, done = [], threading.Event()

    def poll() -> None:
        card = f"--id=GPU-{torch.cuda.get_device_properties(0).uuid}"
        command = ["nvidia-smi", card, "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        while not readings or not done.wait(0.1):
            readings.append(float(subprocess.check_output(command)) * 2**20 / 1e9)

    if ON_GPU:
        threading.Thread(target=poll, daemon=True).start()
    result = run("step.py", "ZeRO-2", name_of(workload), "--steps", 1, "--memory-limit-gb", limit_gb * 1e9 / 2**30)
    done.set()
    return max(readings) - readings[0] if readings and not math.isnan(result["step"]) else math.nan


def verdict(value: float, limit: float) -> dict[str, Any]:
    word = "failed to run" if math.isnan(value) else "met" if value <= limit else "MISSED"
    return {"measured": value, "at most": limit, "": word if ON_GPU else "needs a GPU"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    in_40, in_80 = peak_gb("standard", 40), peak_gb("long-response", 80)  # first: they also fill the compiler's caches
    rows = contenders(name_of("standard"))
    ours, stage_3, long_trl = rows[OURS], rows[OURS_SHARDED], fastest_trl(name_of("long-prompt"))
    long, small = (run("step.py", "ZeRO-2", name_of(name)) for name in ("long-prompt", "small-batch"))
    rates = measure_device()  # last, since it holds on to memory
    least, long_least = (floor(WORKLOADS[name_of(name)], *rates) for name in ("standard", "long-prompt"))
    batch = WORKLOADS[name_of("small-batch")]
    decode = small["rollout"] / batch.new_tokens / (weight_bytes(batch) / rates[0])

    at_most = {
        "standard: step / floor": (ours["step"] / least["step"], 1.6),
        "standard: rollout / floor": (ours["rollout"] / least["rollout"], 1.7),
        "standard: ZeRO-3 / ZeRO-2": (stage_3["step"] / ours["step"], 1.1),
        "standard: flips / step": (max(row["flips"] / row["step"] for row in (ours, stage_3)), 0.03),
        "standard: bf16 logprob gap": (ours["logprob gap"], 0.02),
        "standard: seconds from launch to the first step's end": (ours["first step ends"], 45),
        "long prompt: step / floor": (long["step"] / long_least["step"], 1.7),
        "long prompt: step / TRL's": (long["step"] / long_trl["step"], 1 / 8),
        "small batch: decode step / reading the weights": (decode, 1.7),
        "standard: GB, when told 40": (in_40, 40),
        "16,384-token responses: GB": (in_80, 80),
    }
    print(f"{machine()}; {rates[0] / 1e9:,.0f} GB/s, {rates[1] / 1e9:,.0f} GFLOP/s")
    rows["floor"] = least
    show(rows | {f"long prompt: {OURS}": long, "long prompt: TRL": long_trl, "long prompt: floor": long_least})
    print(f"TRL / step: {rows['TRL']['step'] / ours['step']:.2f}")
    results = {name: verdict(*pair) for name, pair in at_most.items()}
    print_table(results)
    if args.plot:
        plot(rows, args.plot)
    if ON_GPU and any(row[""] != "met" for row in results.values()):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
