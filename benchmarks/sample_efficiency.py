"""Plots held-out accuracy against sampled tokens, for variants of the quick start.

python benchmarks/sample_efficiency.py [--runs grpo curriculum] [--seeds 0 1 2] [--plot curves.png]

Every run may sample equally many tokens, which include those of groups that it throws away. It
trains on few rows, because a curriculum can skip only a row that it has seen. Finished runs are
not repeated.
"""

import argparse
import itertools
import json
import shutil
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from workloads import print_table, read_lines

from deepspeed_rl import Callback, Trainer
from deepspeed_rl.trainer.callbacks import RunState

ROOT = Path(__file__).parent.parent
TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
TRAIN_ROWS = 32
EVALUATIONS = 4
# Each of these is laid over the `rl` block of ds.json.
RUNS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dynamic_sampling": {"algorithm": {"dynamic_sampling": True}},
    "curriculum": {"curriculum": True},
    "teacher": {"algorithm": {"name": "distill", "teacher": TEACHER, "divergence": "reverse_kl"}},
    "self_teacher": {
        "algorithm": {
            "name": "distill",
            "teacher": "self",
            "teacher_context": "The answer is {answer}.",
            "divergence": "reverse_kl",
        }
    },
}


class Point(NamedTuple):
    step: int
    tokens: float
    accuracy: float


class TokenBudget(Callback):
    """Evaluates at equal shares of a number of sampled tokens, and stops the run after the last."""

    def __init__(self, budget: int) -> None:
        self.curve: list[Point] = []
        self._budget = budget
        self._tokens = 0.0

    def on_start(self, state: RunState) -> None:
        state.auto_evaluate = False
        state.auto_save = False
        self._evaluate(state)

    def on_step(self, state: RunState) -> None:
        self._tokens += state.metrics["rollout/sampled_tokens"]
        if self._tokens >= self._budget * len(self.curve) / EVALUATIONS:
            self._evaluate(state)
        if self._tokens >= self._budget:
            state.stop()

    def _evaluate(self, state: RunState) -> None:
        self.curve.append(Point(state.step, self._tokens, state.evaluate()["eval/reward"]))


def train(name: str, seed: int, budget: int, folder: Path) -> list[Point]:
    examples = ROOT / "examples/addition"
    config = json.loads((ROOT / "ds.json").read_text())
    config["rl"] |= RUNS[name] | {"seed": seed, "steps": 1000, "output_dir": str(folder)}
    del config["rl"]["data"]
    shutil.rmtree(folder, ignore_errors=True)
    token_budget = TokenBudget(budget)
    Trainer(
        config,
        data=read_lines(examples / "train.jsonl")[:TRAIN_ROWS],
        eval_data=read_lines(examples / "eval.jsonl"),
        callbacks=[token_budget],
    ).train()
    shutil.rmtree(folder)
    return token_budget.curve


def average(curves: list[list[Point]]) -> list[Point]:
    """Returns the mean of the seeds' first evaluations, of their second ones, and so on."""
    means = []
    for points in zip(*curves, strict=True):
        steps, tokens, accuracy = map(statistics.fmean, zip(*points, strict=True))
        means.append(Point(round(steps), tokens, accuracy))
    return means


def find_tokens_to_reach(curve: list[Point], accuracy: float) -> float | None:
    """Interpolates between evaluations. Returns None if the curve stays below the accuracy."""
    for before, after in itertools.pairwise(curve):
        if before.accuracy < accuracy <= after.accuracy:
            share = (accuracy - before.accuracy) / (after.accuracy - before.accuracy)
            return before.tokens + share * (after.tokens - before.tokens)
    return None


def show(curves: dict[str, list[list[Point]]]) -> None:
    plain_end = average(curves["grpo"])[-1] if "grpo" in curves else None
    rows = {}
    for name, by_seed in curves.items():
        mean = average(by_seed)
        row: dict[str, object] = {"steps": mean[-1].step, "tokens": mean[-1].tokens}
        for index, point in enumerate(mean):
            row[f"at {index / EVALUATIONS:.0%}"] = f"{point.accuracy:.2f}"
        row["at the end, by seed"] = ", ".join(f"{curve[-1].accuracy:.2f}" for curve in by_seed)
        if plain_end:
            tokens = find_tokens_to_reach(mean, plain_end.accuracy)
            share = f"{tokens / plain_end.tokens:.0%}" if tokens else "not reached"
            row["tokens for grpo's last accuracy"] = share
        rows[name] = row
    print_table(rows)


def plot(curves: dict[str, list[list[Point]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, by_seed in curves.items():
        _, tokens, accuracy = zip(*average(by_seed), strict=True)
        (line,) = axes.plot(tokens, accuracy, label=name)
        _, tokens, accuracy = zip(*itertools.chain(*by_seed), strict=True)
        axes.scatter(tokens, accuracy, s=8, alpha=0.5, color=line.get_color())
    axes.set(xlabel="sampled tokens", ylabel="held-out accuracy", ylim=(0, 1.02))
    axes.legend(fontsize=8)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--tokens", type=int, default=12_000, help="what each run may sample")
    parser.add_argument("--folder", type=Path, default=ROOT / "runs/sample_efficiency")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    folder = args.folder / str(args.tokens)
    folder.mkdir(parents=True, exist_ok=True)

    curves: dict[str, list[list[Point]]] = {name: [] for name in args.runs}
    for seed, name in itertools.product(args.seeds, args.runs):
        path = folder / f"{name}-{seed}.json"
        if not path.exists():
            curve = train(name, seed, args.tokens, path.with_suffix(""))
            path.write_text(json.dumps(curve))
        curves[name].append([Point(*point) for point in json.loads(path.read_text())])
    show(curves)
    if args.plot:
        plot(curves, args.plot)


if __name__ == "__main__":
    main()
