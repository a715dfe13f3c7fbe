"""Counts the decode steps and the tokens of dynamic sampling, in waves and with oversampling.

python benchmarks/dynamic_sampling.py [--workload long-tail] [--steps 8] [--ranks 2]

A group's seed decides the lengths of its replies, and whether it has signal. Figures are means over
all steps, the first included. The update is left out, since it is the same in each row. On a CPU
the stub engine stands in for the model, so only the counts carry over.
"""

import argparse
import asyncio
import hashlib
import logging
import os
import statistics
import sys
import tempfile
from typing import Any

import numpy as np
from workloads import ON_GPU, WORKLOADS, free_port, machine, print_table, report, run_alone

from deepspeed_rl import Callback, Experience, Task, Trainer, Workflow
from deepspeed_rl.trainer.callbacks import RunState


class HashGroups(Callback):
    """Hashes which episodes each step trains on: their ids, prompts, lengths and rewards."""

    def __init__(self, prompt_tokens: int) -> None:
        self.hash = hashlib.sha256()
        self._prompt_tokens = prompt_tokens

    def on_rollout(self, state: RunState, experiences: list[Experience]) -> None:
        for each in experiences:
            prompt = each.tokens[: self._prompt_tokens]
            episode = (state.step, each.id, prompt, each.action_count, each.reward)
            self.hash.update(repr(episode).encode())


def measure(args: argparse.Namespace, oversampling: bool, folder: str) -> dict[str, Any]:
    workload = WORKLOADS[args.workload]

    class SetLengths(Workflow):
        repeatable = True

        async def run(self, task: Task, model: Any) -> list[list[Experience]]:
            seed = task.seed or 0
            pairs = zip(model.repeats, workload.lengths(seed), strict=False)
            await asyncio.gather(
                *(each.generate(task.prompt_ids, max_new_tokens=length) for each, length in pairs)
            )
            has_signal = int(np.random.default_rng([seed, 1]).random() < args.signal)
            return [
                each.experiences(run % 2 * has_signal) for run, each in enumerate(model.repeats)
            ]

    sampling = {
        "max_new_tokens": workload.new_tokens,
        "n_samples_per_prompt": workload.samples,
        "eos_token_ids": [],
    }
    # Every reply ends at its length, so `mask_truncated` leaves the update next to nothing to do.
    algorithm = {"dynamic_sampling": True, "oversampling": oversampling, "mask_truncated": True}
    rl = {
        "output_dir": folder,
        "steps": args.steps,
        "prompts_per_step": workload.prompts,
        "sampling": sampling,
        "algorithm": algorithm,
        "logged_groups": 0,
        "checkpoint": {"keep": 0},
        "rollout": {"engine": args.engine},
    }
    groups = HashGroups(workload.prompt_tokens)
    history = Trainer(
        {"bf16": {"enabled": "auto"}, "rl": rl},
        model=workload.model(),
        tokenizer=workload.tokenizer(),
        data=workload.prompt_rows(4),
        workflow=SetLengths,
        callbacks=[groups],
    ).train()
    names = {
        "decode steps": "rollout/decode_steps",
        "sampled tokens": "rollout/sampled_tokens",
        "filtered groups": "tasks/filtered",
        "aborted groups": "tasks/aborted",
    }
    if args.engine != "stub":
        names["rollout s"] = "time/rollout"
    row = {
        name: statistics.fmean(step.get(key, 0) for step in history) for name, key in names.items()
    }
    return row | {"trained groups": groups.hash.hexdigest()[:8]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--workload", choices=WORKLOADS, default="long-tail" if ON_GPU else "tiny-long-tail"
    )
    parser.add_argument("--engine", default="hybrid_engine" if ON_GPU else "stub")
    parser.add_argument("--signal", type=float, default=0.5, help="the share of groups with signal")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--ranks", type=int, default=2, help="of a third row; 1 leaves it out")
    parser.add_argument("--alone", help=argparse.SUPPRESS)
    args = parser.parse_args()
    # The warnings would be about this benchmark's cut-off replies.
    logging.getLogger("deepspeed_rl").setLevel("ERROR")
    if args.alone:
        row = measure(args, oversampling=True, folder=args.alone)
        if os.environ["RANK"] == "0":
            report(row)
        return

    rows = {}
    with tempfile.TemporaryDirectory() as folder:
        if args.ranks > 1:
            # These come first, while this process holds none of a GPU's memory.
            launch = ["-m", "torch.distributed.run", f"--nproc-per-node={args.ranks}"]
            launch += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
            on_ranks = run_alone(f"{folder}/ranks", *launch, *sys.argv)
        rows["waves"] = measure(args, False, f"{folder}/waves")
        rows["oversampling"] = measure(args, True, f"{folder}/oversampling")
    if args.ranks > 1:
        rows[f"oversampling, {args.ranks} ranks"] = on_ranks
    for row in filter(None, rows.values()):
        row["steps over waves'"] = row["decode steps"] / rows["waves"]["decode steps"]
        row["tokens over waves'"] = row["sampled tokens"] / rows["waves"]["sampled tokens"]
    print(args.workload, "with", args.engine, "on", machine())
    print_table(rows)
    if len({row.get("trained groups") for row in rows.values()}) > 1:
        raise SystemExit("The rows have not trained on the same groups.")


if __name__ == "__main__":
    main()
