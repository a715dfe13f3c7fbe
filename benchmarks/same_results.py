"""Trains tiny models with a seeded spread of configs, to show that a refactoring changes no bit.

    PYTHONPATH=OLD_CHECKOUT python benchmarks/same_results.py before.json
    PYTHONPATH=. python benchmarks/same_results.py after.json --against before.json

It also runs under `torchrun`, and on the simulated GPU. Compare results from the same launcher.
"""

import argparse
import hashlib
import json
import os
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parent.parent / "tests"))

import architectures
import tiny
import torch
import transformers

from deepspeed_rl import Trainer

USER_CODE = tiny.ROOT / "tests/user_code.py"
IS_FIRST_RANK = os.environ.get("RANK", "0") == "0"
RANKS = int(os.environ.get("WORLD_SIZE", 1))

# A sampler's log-probabilities are rounded differently in different batches.
BATCH_DEPENDENT_METRICS = (
    "rollout/decode_steps",
    "rollout/prefill_tokens",
    "rollout/sampled_tokens",
    "logprob_gap",
    "importance/mean",
)

Config = dict[str, Any]


def list_changes(folder: Path) -> dict[str, Config]:
    """Returns what each case changes in the plain config. DeepSpeed's keys go under "top"."""
    rows = str(folder / "train.jsonl")
    digits = f"{folder / 'rewards.py'}:digits"
    sampling = {"max_new_tokens": 10, "n_samples_per_prompt": 4}
    filters = {"temperature": 0.8, "top_k": 9, "top_p": 0.9, "min_p": 0.01, "stop": ["a"]}
    chat = {"model": str(folder / "chat"), "data": {}, "reward": None}
    changes: dict[str, Config] = {
        "grpo": {},
        **{f"stage {stage}": {"stage": stage} for stage in (0, 1, 3)},
        "bf16": {"top": {"bf16": {"enabled": True}}, "fp32_head": True},
        **{
            name: {"algorithm": {"name": name}}
            for name in ("dr_grpo", "dapo", "gspo", "cispo", "rloo", "reinforce_pp", "ppo")
        },
        "distill": {"algorithm": {"name": "distill", "teacher": str(folder / "qwen2")}},
        "kl, updates": {"algorithm": {"kl_coef": 0.1, "updates": 2, "entropy_coef": 0.01}},
        "lora": {"lora": {"r": 2}, "algorithm": {"kl_coef": 0.1}, "stage": 3},
        "qlora": {"lora": {"r": 2}, "quantization": "nf4"},
        "filters": {"sampling": sampling | filters},
        "evaluation": {"data": {"train": rows, "eval": rows}, "reward": ["last_number", digits]},
        "sft": {
            "algorithm": {"name": "sft"},
            "sampling": {"max_new_tokens": 8},
            "data": {"train": rows, "eval": rows},
        },
        "checkpointing": {"activation_checkpointing": True, "micro_batch_tokens": 16},
        "preemption": {"rollout": {"kv_cache_tokens": 48, "prefill_tokens": 5}},
        "hf": {"rollout": {"engine": "hf"}},
        "unpacked": {"model": str(folder / "bloom")},
        "workers": {"reward_workers": 1},
        "environment": chat | {"env": {"id": f"{USER_CODE}:Digits"}},
        "tools": {"model": chat["model"], "tools": [f"{folder / 'tools.py'}:add"]},
        "mixture": {
            "data": {},
            "reward": None,
            "sources": [
                {"name": "a", "data": {"train": rows}, "reward": digits, "weight": 2},
                {"name": "b", "data": {"train": rows, "stream": True}, "reward": "contains"},
            ],
        },
        "staleness": {"max_staleness": 1, "sampling": sampling | {"eos_token_ids": []}},
        "images": {"model": str(folder / "qwen3_vl"), "data": {"train": str(folder / "see.jsonl")}},
        **{
            kind: {"model": str(folder / kind), "sampling": sampling}
            for kind in architectures.RECENT
        },
    }
    changes["images"] |= {"reward": f"{folder / 'tools.py'}:sum_of_ids", "train_tower": True}
    changes["tools"] |= {"reward": f"{folder / 'tools.py'}:sum_of_ids"}
    changes["tools"] |= {"data": {"train": str(folder / "chat.jsonl")}}
    if RANKS > 1:
        changes["tensor parallel"] = {"stage": 3, "rollout": {"tensor_parallel": 2}}
    return changes


def write_files(folder: Path) -> None:
    import tiny_vlm

    tiny.write_project(folder)
    for kind, overrides in (architectures.RECENT | {"qwen2": {}, "bloom": {}}).items():
        architectures.save(kind, overrides, folder / kind)
    tiny.chatml_model().save_pretrained(folder / "chat")
    tiny.chatml_tokenizer().save_pretrained(folder / "chat")
    tiny_vlm.save("qwen3_vl", folder / "qwen3_vl")
    question = {"prompt": [{"role": "user", "content": "What?"}]}
    for index in range(3):
        tiny_vlm.noise(24, 16, seed=index).save(folder / f"{index}.png")
    pictures = [question | {"image": f"{index}.png"} for index in range(3)]
    (folder / "see.jsonl").write_text("".join(json.dumps(row) + "\n" for row in pictures))
    (folder / "chat.jsonl").write_text((json.dumps(question) + "\n") * 3)
    (folder / "tools.py").write_text(
        'def add(a: int, b: int) -> int:\n    """Adds.\n\n    Args:\n        a: One.\n'
        '        b: The other.\n    """\n    return a + b\n\n\n'
        "def sum_of_ids(completion_ids):\n    return [sum(ids) % 7 for ids in completion_ids]\n"
    )


def make_config(folder: Path, name: str, change: Config) -> Config:
    change = dict(change)
    config = tiny.config(folder, folder / "runs" / name) | change.pop("top", {})
    config["optimizer"] = {"type": "AdamW", "params": {"lr": 3e-3, "weight_decay": 0.1}}
    config["zero_optimization"]["stage"] = change.pop("stage", 2)
    rollout = {"kv_cache_tokens": 4096, "compile": False} | change.pop("rollout", {})
    config["rl"] |= {"steps": 2, "reward_workers": 0, "compile": False, "rollout": rollout} | change
    return config


def summarize(run: Path) -> dict[str, Any]:
    """Returns all that does not depend on the clock or on the folder."""
    metrics = [
        {key: value for key, value in row.items() if "time" not in key and "_per_s" not in key}
        for row in tiny.read_lines(run / "metrics.jsonl")
    ]
    samples = (run / "samples.jsonl").read_text().replace(str(run.parent.parent), "")
    weights = b"".join(path.read_bytes() for path in sorted(run.glob("final/*.safetensors")))
    assert weights and any(row.get("grad_norm") for row in metrics)
    return {
        "metrics": json.dumps(metrics, sort_keys=True),
        "samples": hashlib.sha256(samples.encode()).hexdigest(),
        "weights": hashlib.sha256(weights).hexdigest(),
    }


def select_repeatable(name: str, result: dict[str, str]) -> dict[str, object]:
    """Leaves out the metrics that depend on which turns of an environment share a batch."""
    if name != "environment" or "metrics" not in result:
        return dict(result)
    rows = json.loads(result["metrics"])
    for row in rows:
        for key in BATCH_DEPENDENT_METRICS:
            row.pop(key, None)
    return result | {"metrics": rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--against", type=Path, help="the results of another checkout")
    parser.add_argument("--only", nargs="+", help="the names of some cases")
    parser.add_argument("--files", type=Path, help="a folder for the models, shared by all ranks")
    arguments = parser.parse_args()
    if RANKS > 1 and not (arguments.files and arguments.files.exists()):
        parser.error("several ranks need --files, from an earlier call on one rank")
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    tiny.spare_imports()
    folder = arguments.files or Path(tempfile.mkdtemp())
    if not (folder / "tools.py").exists():
        write_files(folder)

    results = {}
    for name, change in list_changes(folder).items():
        if arguments.only and name not in arguments.only:
            continue
        run_name = f"{name} {os.getppid() if RANKS > 1 else os.getpid()}"
        try:
            Trainer(make_config(folder, run_name, change)).train()
            results[name] = summarize(folder / "runs" / run_name) if IS_FIRST_RANK else {}
        except Exception:
            results[name] = {"error": traceback.format_exc()}
    if not IS_FIRST_RANK:
        return
    arguments.out.write_text(json.dumps(results, indent=1))
    expected = json.loads(arguments.against.read_text()) if arguments.against else results
    problems = 0
    for name, result in results.items():
        ours = select_repeatable(name, result)
        theirs = select_repeatable(name, expected[name])
        differing = [key for key in ours if ours[key] != theirs.get(key)]
        if differing or "error" in result:
            problems += 1
            print(f"{name}: {result.get('error') or 'differs in ' + ', '.join(differing)}")
    print(f"{len(results) - problems} of {len(results)} cases ran, and match.")
    sys.exit(problems > 0)


if __name__ == "__main__":
    main()
