"""Runs the quick start with several seeds, and scores each final/ again with plain transformers.

python benchmarks/learning.py [--seeds 0 1 2]
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

ROOT = Path(__file__).parent.parent


def read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def plain_accuracy(folder: Path) -> float:
    """Uses none of this package: one sample a prompt at temperature 1, and a regular expression."""
    rows = read_lines(ROOT / "examples/addition/eval.jsonl")
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(folder)
    prompts = tokenizer.apply_chat_template(
        [row["prompt"] for row in rows], add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    torch.manual_seed(0)
    out = model.generate(**prompts, do_sample=True, top_k=0, max_new_tokens=16)
    texts = tokenizer.batch_decode(out[:, prompts.input_ids.shape[1] :], skip_special_tokens=True)
    return statistics.fmean(re.findall(r"\d+", t)[-1:] == [row["answer"]] for t, row in zip(texts, rows, strict=True))


def run(seed: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        command = [str(Path(sys.executable).with_name("deepspeed")), "--num_gpus=1", "train.py", "--config", "ds.json"]
        overrides = [f"rl.seed={seed}", f"rl.output_dir={folder}", "rl.eval.every=30"]
        subprocess.run([*command, "--set", *overrides], cwd=ROOT, stdout=sys.stderr, check=True)
        before, *steps = read_lines(Path(folder, "metrics.jsonl"))
        return {
            "before": before["eval/reward"],
            "after": steps[-1]["eval/reward"],
            "plain_transformers": plain_accuracy(Path(folder, "final")),
            "seconds_a_step": statistics.fmean(step["time/step"] for step in steps),
            "largest_logprob_gap": max(step["logprob_gap"] for step in steps),
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    results = []
    for seed in parser.parse_args().seeds:
        results.append(run(seed))
        print(json.dumps({"seed": seed} | results[-1]), flush=True)
    print(json.dumps({"seed": "mean"} | {key: statistics.fmean(r[key] for r in results) for key in results[0]}))
