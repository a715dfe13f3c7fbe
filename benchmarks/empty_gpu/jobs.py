"""The trainer of each workload on the empty GPU."""

import json
import math
from pathlib import Path
from typing import Any

import torch
import transformers
from step import QUICK_START, ROOT, alternating, setting
from workloads import WORKLOADS, Workload

WEIGHTS_PER_FILE = 64  # Linux refuses to map a file that is larger than the host's memory


def write_empty_file(weights: dict[str, torch.Tensor], path: Path) -> None:
    """Writes safetensors as a sparse file, so that the values take no room on the disk."""
    entries = {}
    size = 0
    for name, weight in weights.items():
        entries[name] = {
            "dtype": "BF16",
            "shape": list(weight.shape),
            "data_offsets": [size, size + weight.nbytes],
        }
        size += weight.nbytes
    header = json.dumps(entries).encode()
    header = header.ljust(8 * math.ceil(len(header) / 8))
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size)


def save_empty_model(work: Workload, folder: Path) -> None:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            work.shape.config(), dtype=torch.bfloat16
        )
    model.config.save_pretrained(folder)
    weights = list(model.named_parameters())
    files = {}
    for first in range(0, len(weights), WEIGHTS_PER_FILE):
        part = dict(weights[first : first + WEIGHTS_PER_FILE])
        path = folder / f"model-{first}.safetensors"
        write_empty_file(part, path)
        files |= dict.fromkeys(part, path.name)
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": files})
    )


def save_teacher(override: str, workload: str, folder: Path) -> str:
    """Turns `rl.algorithm.teacher=<a workload>` into a model of that shape. Others stay as is."""
    key, _, name = override.partition("=")
    if key != "rl.algorithm.teacher" or name not in WORKLOADS:
        return override
    save_empty_model(WORKLOADS[name], folder)
    WORKLOADS[workload].tokenizer().save_pretrained(folder)
    return f"{key}={folder}"


def make_quick_start(steps: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns ds.json with a second reward. Its own gives 0 here, which would skip the update."""
    config = json.loads((ROOT / "ds.json").read_text())
    config["rl"]["steps"] = steps
    config["rl"]["eval"]["pass_on"] = config["rl"]["reward"]
    return config, {"reward": [config["rl"]["reward"], alternating]}


def make_job(
    name: str, steps: int, folder: Path, is_quantized: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns a config, and the Trainer's keyword arguments."""
    if name == QUICK_START:
        config, objects = make_quick_start(steps)
    else:
        options = {"with_model": False} if is_quantized else {}
        config, objects = setting(name, steps, **options)
        if WORKLOADS[name].median_new_tokens:
            del config["rl"]["sampling"]["eos_token_ids"]
        if is_quantized:  # only files can be loaded in 4 bits
            save_empty_model(WORKLOADS[name], folder / "model")
            config["rl"]["model"] = str(folder / "model")
    config["rl"]["output_dir"] = str(folder / "run")
    return config, objects
