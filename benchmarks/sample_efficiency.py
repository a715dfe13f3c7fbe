"""Plots held-out accuracy against sampled tokens, for variants of the quick start.

python benchmarks/sample_efficiency.py [--runs grpo curriculum] [--seeds 0 1 2] [--plot curves.png]

A run's budget counts all sampled tokens, with those of groups that it throws away. Distillation,
whose steps cost more, gets half of it. The runs have few rows, because a curriculum can skip only
a row that it has seen. The teacher is the quick start's model, trained on all rows; its tokens are
not counted. Finished runs are not repeated.
"""

import argparse
import copy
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
EXAMPLES = ROOT / "examples/addition"
TRAIN_ROWS = 32
EVALUATIONS = 4
TEACHER_SEED = 100
TEACHER_LEARNING_RATE = 2e-5
DISTILL = {"name": "distill", "divergence": "reverse_kl"}
# Each of these is laid over the `rl` block of ds.json.
RUNS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dynamic_sampling": {"algorithm": {"dynamic_sampling": True}},
    "curriculum": {"curriculum": True},
    "distillation": {"algorithm": DISTILL},
    "self_distillation": {
        "algorithm": DISTILL
        | {"teacher": "reference", "teacher_context": "The answer is {answer}."}
    },
}


class Point(NamedTuple):
    step: int
    tokens: float
    accuracy: float


class TokenBudget(Callback):
    """Evaluates after every `interval` sampled tokens, and stops the run at `budget`."""

    def __init__(self, interval: float, budget: float) -> None:
        self.curve: list[Point] = []
        self._interval = interval
        self._budget = budget
        self._tokens = 0.0

    def on_start(self, state: RunState) -> None:
        state.auto_evaluate = False
        state.auto_save = False
        self._evaluate(state)

    def on_step(self, state: RunState) -> None:
        self._tokens += state.metrics["rollout/sampled_tokens"]
        if self._tokens >= self._interval * len(self.curve):
            self._evaluate(state)
        if self._tokens >= self._budget:
            state.stop()

    def _evaluate(self, state: RunState) -> None:
        self.curve.append(Point(state.step, self._tokens, state.evaluate()["eval/reward"]))


def read_quick_start(seed: int, folder: Path) -> dict[str, Any]:
    """Returns ds.json without its data, for a run that starts anew in `folder`."""
    config = json.loads((ROOT / "ds.json").read_text())
    config["rl"] |= {"seed": seed, "output_dir": str(folder), "checkpoint": {"keep": 0}}
    del config["rl"]["data"]
    shutil.rmtree(folder, ignore_errors=True)
    return config


def train_teacher(folder: Path) -> Path:
    """Returns the folder of the teacher's weights."""
    if not (folder / "final").exists():
        config = read_quick_start(TEACHER_SEED, folder)
        config["optimizer"]["params"]["lr"] = TEACHER_LEARNING_RATE
        config["rl"]["eval"]["every"] = config["rl"]["steps"]
        rows = read_lines(EXAMPLES / "train.jsonl")
        Trainer(config, data=rows, eval_data=read_lines(EXAMPLES / "eval.jsonl")).train()
    return folder / "final"


def train(name: str, seed: int, tokens: int, folder: Path) -> list[Point]:
    config = read_quick_start(seed, folder / f"{name}-{seed}")
    config["rl"] |= copy.deepcopy(RUNS[name]) | {"steps": 1000}
    algorithm = config["rl"]["algorithm"]
    is_distillation = algorithm.get("name") == "distill"
    if is_distillation and "teacher" not in algorithm:
        algorithm["teacher"] = str(train_teacher(folder / "teacher"))
    token_budget = TokenBudget(tokens / EVALUATIONS, tokens / 2 if is_distillation else tokens)
    Trainer(
        config,
        data=read_lines(EXAMPLES / "train.jsonl")[:TRAIN_ROWS],
        eval_data=read_lines(EXAMPLES / "eval.jsonl"),
        callbacks=[token_budget],
    ).train()
    shutil.rmtree(Path(config["rl"]["output_dir"]) / "final")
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
        for index, point in itertools.zip_longest(range(EVALUATIONS + 1), mean):
            row[f"at {index / EVALUATIONS:.0%}"] = f"{point.accuracy:.2f}" if point else None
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
    parser.add_argument("--tokens", type=int, default=12_000, help="the budget of a run")
    parser.add_argument("--folder", type=Path, default=ROOT / "runs/sample_efficiency")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    folder = args.folder / str(args.tokens)
    folder.mkdir(parents=True, exist_ok=True)

    curves: dict[str, list[list[Point]]] = {name: [] for name in args.runs}
    for seed, name in itertools.product(args.seeds, args.runs):
        path = folder / f"{name}-{seed}.json"
        if not path.exists():
            curve = train(name, seed, args.tokens, folder)
            path.write_text(json.dumps(curve))
        curves[name].append([Point(*point) for point in json.loads(path.read_text())])
    show(curves)
    if "distillation" in curves:
        accuracy = read_lines(folder / "teacher/metrics.jsonl")[-1]["eval/reward"]
        print(f"The teacher's held-out accuracy is {accuracy:.2f}.")
    if args.plot:
        plot(curves, args.plot)


if __name__ == "__main__":
    main()
