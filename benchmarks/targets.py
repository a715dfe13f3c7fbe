"""Checks the trainer on a GPU and measures its targets, in parts, the most important first.

scripts/gpu [PART ...] [--minutes 10] [--out runs/gpu]

Each part has a time limit, and one that fails does not stop the others. results.md in the folder
grows as they end, and log.txt has their output. Ratios are taken within one call, so a part also
runs what it is compared with.
"""

import argparse
import contextlib
import functools
import importlib.util
import io
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from compare import OURS, OURS_SHARDED, peers, plot, show
from floor import floor, weight_bytes
from workloads import ON_GPU, WORKLOADS, machine, print_table, run_alone, run_limited, time_limit

HERE = Path(__file__).parent
FILTERS = "--top-k", 20, "--top-p", 0.95
# These fast paths have a fallback that may turn out to be as fast.
OPTIONAL_PATHS = (
    "overlapped_bursts",
    "fused_projections",
    "cascade_attention",
    "sampler_candidates",
    "prefill_attention",
    "compiled_prefill",
    "kept_logits",
    "foreach_gradients",
    "flash_attention",
    "prefix_gradients",
)
SHORTEST_PART = 20  # seconds; with less left, none is begun


class Target(NamedTuple):
    name: str
    measured: float
    limit: float
    is_least: bool = False

    @property
    def is_met(self) -> bool:
        return self.measured >= self.limit if self.is_least else self.measured <= self.limit


class Failed(Exception):
    """A command has failed, and log.txt says why."""


def name_of(workload: str) -> str:
    return workload if ON_GPU else "tiny"


@functools.cache
def measure(script: str, contender: str, *options: Any) -> dict[str, Any]:
    if not (result := run_alone(contender, HERE / script, *options)):
        raise Failed(" ".join(map(str, (script, contender, *options))))
    return result


def step(workload: str, *options: Any, stage: int = 2) -> dict[str, Any]:
    return measure(
        "step.py", f"ZeRO-{stage}", "--workload", name_of(workload), "--steps", 2, *options
    )


def standard_step() -> dict[str, Any]:
    return step("standard", "--profile")


def rates() -> list[float]:
    return measure("floor.py", "rates")["rates"]


def beside_floor(workload: str, ours: dict[str, Any]) -> dict[str, float]:
    least = floor(WORKLOADS[name_of(workload)], *rates())
    show({OURS: ours, "floor": least})
    return {part: ours[part] / least[part] for part in least}


def command() -> list[Target]:
    """The real command learns, is killed, and resumes."""
    result = measure("first_run.py", "command")
    print_table({"a tiny model": result})
    return [
        Target(
            "the reward rises by",
            result["reward after"] - result["reward before"],
            0.3,
            is_least=True,
        )
    ]


def _pytest(device: str, processes: int) -> list[Target]:
    parallel = ["--numprocesses", min(processes, os.cpu_count() or 1), "--dist", "loadgroup"]
    options = ["--quiet", "--tb=short", *(parallel if importlib.util.find_spec("xdist") else [])]
    result = run_limited(
        [sys.executable, "-m", "pytest", *options], cwd=HERE.parent, env={"TEST_DEVICE": device}
    )
    print(result.stdout, file=sys.stderr)
    print("```", *result.stdout.splitlines()[-20:], "```", sep="\n")
    if result.returncode:
        raise Failed("pytest")
    return []


def tests() -> list[Target]:
    """The tests that need a GPU, and the kernels' tests on it."""
    return _pytest("cuda", processes=8)


def standard() -> list[Target]:
    """The standard workload, with a profile by kernel."""
    ours = standard_step()
    ratios = beside_floor("standard", ours)
    bandwidth, flops = rates()
    print(f"\nThe floor is that of {bandwidth / 1e9:,.0f} GB/s and {flops / 1e9:,.0f} GFLOP/s.\n")
    print_table(ours["profile"])
    return [
        Target("step / floor", ratios["step"], 1.5),
        Target("rollout / floor", ratios["rollout"], 1.6),
        Target("flips / step", ours["flips"] / ours["step"], 0.03),
        Target("logprob_gap", ours["logprob gap"], 0.02),
    ]


def filters() -> list[Target]:
    """top-k 20 and top-p 0.95; and the launch, now that the compiler's caches are warm."""
    plain = standard_step()
    filtered = step("standard", *FILTERS)
    return [
        Target("rollout with filters / without", filtered["rollout"] / plain["rollout"], 1.05),
        Target("seconds from launch to the first step's end", filtered["first step ends"], 45),
    ]


def zero_3() -> list[Target]:
    """ZeRO-3 against ZeRO-2."""
    plain = standard_step()
    sharded = step("standard", stage=3)
    return [
        Target("ZeRO-3 / ZeRO-2", sharded["step"] / plain["step"], 1.1),
        Target("flips / step", sharded["flips"] / sharded["step"], 0.03),
    ]


def long_prompt() -> list[Target]:
    """Prompts of 2,048 tokens."""
    return [Target("step / floor", beside_floor("long-prompt", step("long-prompt"))["step"], 1.6)]


def small_batch() -> list[Target]:
    """Eight rows."""
    workload = WORKLOADS[name_of("small-batch")]
    seconds = step("small-batch")["rollout"] / workload.new_tokens
    return [
        Target(
            "a decode step / reading the weights",
            seconds * rates()[0] / weight_bytes(workload),
            1.6,
        )
    ]


def _beside_generate(workload: str) -> list[Target]:
    ours = step(workload)
    theirs = measure("rollout.py", "generate", "--workload", name_of(workload))["seconds"]
    return [
        Target("step / floor", beside_floor(workload, ours)["step"], 2),
        Target("generate / rollout", theirs / ours["rollout"], 5, is_least=True),
    ]


def recurrent() -> list[Target]:
    """Qwen3.5-2B's shape."""
    return _beside_generate("recurrent")


def experts() -> list[Target]:
    """Four layers of Qwen3-30B-A3B's shape."""
    return _beside_generate("experts")


def long_tail() -> list[Target]:
    """Whole steps with log-normal lengths, on-policy and with staleness 2."""
    options = "--workload", name_of("long-tail"), "--steps", 3
    rows = {f"staleness {eta}": measure("staleness.py", eta, *options) for eta in "02"}
    print_table(rows)
    on_policy, stale = (row["trained tokens/s"] for row in rows.values())
    return [
        Target(
            "trained tokens a second, staleness 2 / on-policy",
            stale / on_policy,
            1.7,
            is_least=True,
        )
    ]


def _peak_gb(workload: str, limit_gb: float) -> float:
    """What the driver has handed out, which counts the KV cache and CUDA's own share too."""

    def used() -> float:
        if not ON_GPU:
            return 0.0
        card = f"--id=GPU-{torch.cuda.get_device_properties(0).uuid}"
        query = ["nvidia-smi", card, "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        return float(subprocess.check_output(query)) * 2**20 / 1e9

    def poll() -> None:
        while not done.wait(0.1):
            readings.append(used())

    readings = [used()]
    done = threading.Event()
    threading.Thread(target=poll, daemon=True).start()
    try:
        step(workload, "--steps", 1, "--memory-limit-gb", limit_gb * 1e9 / 2**30)
    finally:
        done.set()
    return max(readings) - readings[0]


def memory() -> list[Target]:
    """The standard workload when told 40 GB, and responses of 16,384 tokens."""
    return [
        Target("standard: GB, when told 40", _peak_gb("standard", 40), 40),
        Target("16,384-token responses: GB", _peak_gb("long-response", 80), 80),
    ]


def qlora() -> list[Target]:
    """Qwen2.5-14B's shape in 4 bits, held to what a 24 GB card has free."""
    ours = step("14b", "--steps", 1, "--lora", "--nf4", "--memory-limit-gb", 22)
    print_table({"QLoRA": ours})
    return [Target("logprob_gap", ours["logprob gap"], 0.02)]


def tuning() -> list[Target]:
    """A step without each optimization in turn. Above 1, the optimization pays."""
    print("| Without | Workload | Rollout / with | Update / with |\n| --- | --- | --- | --- |")
    for name in OPTIONAL_PATHS:
        workload = "long-prompt" if "prefill" in name else "standard"
        options = FILTERS if name == "sampler_candidates" else ()
        base = (
            standard_step() if workload == "standard" and not options else step(workload, *options)
        )
        with contextlib.suppress(Failed):  # the others still count; a missing row is in log.txt
            row = step(workload, *options, "--without", name)
            rollout, update = (row[part] / base[part] for part in ("rollout", "update"))
            print(f"| {name} | {workload} | {rollout:.3f} | {update:.3f} |")
    return []


def beside_peers() -> list[Target]:
    """TRL, `generate` and DeepSpeed's own rollout. It draws speed.png."""
    rows = {OURS: standard_step(), OURS_SHARDED: step("standard", stage=3)} | peers(
        name_of("standard")
    )
    rows["floor"] = floor(WORKLOADS[name_of("standard")], *rates())
    show(rows)
    plot(rows, Path("speed.png"))
    return []


def cpu_tests() -> list[Target]:
    """The rest of the test suite, which never uses the GPU."""
    return _pytest("cpu", processes=12)


SECONDS: dict[Callable[[], list[Target]], int] = {
    command: 180,
    tests: 200,
    standard: 200,
    filters: 90,
    zero_3: 120,
    long_prompt: 90,
    small_batch: 60,
    long_tail: 240,
    recurrent: 300,
    experts: 240,
    memory: 200,
    qlora: 400,
    tuning: 540,
    beside_peers: 400,
    cpu_tests: 540,
}
PARTS = {part.__name__.replace("_", "-"): part for part in SECONDS}


def run_part(part: Callable[[], list[Target]], seconds: float) -> bool:
    """Prints its result, and returns whether all is well."""
    if seconds < SHORTEST_PART:
        print("Not run: the time was up.")
        return False
    start = time.monotonic()
    try:
        with time_limit(seconds):
            targets = part()
    except Exception as error:
        is_late = time.monotonic() - start >= seconds
        outcome = f"Stopped at its limit of {seconds:.0f} s" if is_late else "Failed"
        print(f"\n**{outcome}**: {error!r}. See log.txt.")
        return False
    for target in targets:
        verdict = "met" if target.is_met else "**MISSED**"
        bound = "at least" if target.is_least else "at most"
        if not ON_GPU:
            verdict = "no GPU"
        print(f"\n- {target.name}: {target.measured:.3g}, {bound} {target.limit:g}: {verdict}")
    print(f"\nThis took {time.monotonic() - start:.0f} s.")
    return all(target.is_met or not ON_GPU for target in targets)


def main() -> None:
    listed = "\n".join(
        f"  {name:14}{SECONDS[part]:4} s  {part.__doc__}" for name, part in PARTS.items()
    )
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"parts, and their limits:\n{listed}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help="by default all, for as long as there is time"
    )
    parser.add_argument("--minutes", type=float, default=9.5, help="for all parts together")
    parser.add_argument("--out", type=Path, default=HERE.parent / "runs/gpu")
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="without a GPU, on a tiny workload: checks this script",
    )
    args = parser.parse_args()
    if unknown := [name for name in args.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}. Choose from: {', '.join(PARTS)}")
    if not ON_GPU and not args.rehearse:
        raise SystemExit(
            "torch finds no GPU. --rehearse runs the parts on the CPU, with a tiny workload."
        )
    end = time.monotonic() + 60 * args.minutes
    successes = []
    args.out.mkdir(parents=True, exist_ok=True)
    print(f"Writing to {args.out}")
    os.chdir(args.out)
    Path("results.md").write_text(f"# {machine()}\n")
    with open("log.txt", "w") as log:
        os.dup2(log.fileno(), sys.stderr.fileno())
    for name in args.parts or PARTS:
        print(f"\n===== {name}", file=sys.stderr, flush=True)
        with contextlib.redirect_stdout(io.StringIO()) as text:
            print(f"\n## {name}\n")
            successes.append(
                run_part(PARTS[name], min(SECONDS[PARTS[name]], end - time.monotonic()))
            )
        print(text.getvalue(), end="", flush=True)
        with open("results.md", "a") as results:
            results.write(text.getvalue())
    raise SystemExit(not all(successes))


if __name__ == "__main__":
    main()
