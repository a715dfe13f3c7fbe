"""Measures every speed and memory target on one GPU, in one run, and prints which are met.

python benchmarks/targets.py [--plot docs/speed.png]

Without a GPU it runs a tiny workload in the place of each, which checks the script and says nothing of the targets.
"""

import argparse
import math
import subprocess
import threading
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from floor import floor, measure_device, weight_bytes
from workloads import ON_GPU, WORKLOADS, machine, print_table, run_alone

HERE = Path(__file__).parent
OURS = "deepspeed_rl"
TRL_MICRO_BATCHES = {"standard": (8, 16), "long-prompt": (4,)} if ON_GPU else defaultdict(lambda: (4,))


def name_of(workload: str) -> str:
    return workload if ON_GPU else "tiny"


def run(script: str, contender: str, workload: str, *options: Any) -> dict[str, float]:
    """A contender that fails gives NaN for everything."""
    return defaultdict(lambda: math.nan, run_alone(contender, HERE / script, "--workload", name_of(workload), *options))


def fastest_trl(workload: str) -> dict[str, float]:
    runs = [run("step.py", "TRL", workload, "--steps", 1, "--trl-micro-batch", n) for n in TRL_MICRO_BATCHES[workload]]
    return min(runs, key=lambda row: math.inf if math.isnan(row["step"]) else row["step"])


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
    result = run("step.py", "ZeRO-2", workload, "--steps", 1, "--memory-limit-gb", limit_gb * 1e9 / 2**30)
    done.set()
    return max(readings) - readings[0] if readings and not math.isnan(result["step"]) else math.nan


def verdict(value: float, limit: float) -> dict[str, Any]:
    word = "failed to run" if math.isnan(value) else "met" if value <= limit else "MISSED"
    return {"measured": value, "at most": limit, "": word if ON_GPU else "needs a GPU"}


def plot(panels: dict[str, dict[str, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((5 * len(panels), 2.4), layout="constrained")
    for axes, (title, seconds) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        colors = ["#2f6fed" if name == OURS else "#9aa3b0" for name in seconds]
        axes.bar_label(axes.barh(list(seconds), list(seconds.values()), color=colors), fmt=" %.3g")
        axes.set(title=title, xlabel="seconds")
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    in_40, in_80 = peak_gb("standard", 40), peak_gb("long-response", 80)  # first: they also fill the compiler's caches
    stage_3 = run("step.py", "ZeRO-3", "standard")
    ours, long, small = (run("step.py", "ZeRO-2", name) for name in ("standard", "long-prompt", "small-batch"))
    trl, long_trl = map(fastest_trl, ("standard", "long-prompt"))
    peers = {name: run("rollout.py", name, "standard")["seconds"] for name in ("generate", "deepspeed")}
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
    rows = {OURS: ours, f"{OURS}, ZeRO-3": stage_3, "TRL": trl} | {k: {"rollout": v} for k, v in peers.items()}
    rows |= {
        "floor": least,
        f"long prompt: {OURS}": long,
        "long prompt: TRL": long_trl,
        "long prompt: floor": long_least,
    }
    print_table({name: {key: row.get(key) for key in ("step", "rollout", "update")} for name, row in rows.items()})
    print(f"TRL / step: {trl['step'] / ours['step']:.2f}")
    results = {name: verdict(*pair) for name, pair in at_most.items()}
    print_table(results)
    if args.plot:
        steps = {"TRL": trl["step"], OURS: ours["step"], "floor": least["step"]}
        rollouts = {"DeepSpeed's rollout": peers["deepspeed"], "generate": peers["generate"], OURS: ours["rollout"]}
        plot({"A step": steps, "A rollout": rollouts | {"floor": least["rollout"]}}, args.plot)
    if ON_GPU and any(row[""] != "met" for row in results.values()):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
