"""Measures the curriculum's time and memory when each of a million rows has had a group.

python benchmarks/curriculum.py [--rows 1000000]
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import tiny

from deepspeed_rl import Trainer
from deepspeed_rl.curriculum.sampler import GroupResult
from deepspeed_rl.curriculum.task_stream import STATE_FILE, SampledTaskStream
from deepspeed_rl.data.order import TaskStream
from deepspeed_rl.distributed import collectives
from deepspeed_rl.types import Experience, Group, Status

GROUPS = 512
SAMPLES = 8


def report(title, function):
    start = time.process_time()
    result = function()
    print(f"{title}: {time.process_time() - start:.3f} CPU seconds")
    return result


def measure(folder, num_rows):
    config = tiny.config(tiny.write_project(folder), folder)
    config["rl"]["curriculum"] = True
    lines = (json.dumps({"prompt": f"{number}="}) + "\n" for number in range(num_rows))
    (folder / "train.jsonl").write_text("".join(lines))
    job = Trainer(config)._job
    collectives.init_process_group(torch.device("cpu"))
    stream = SampledTaskStream(job.config.rl, job.sources, None)
    for index in range(num_rows):
        passed = [index % 2 == 0] + [True] * (SAMPLES - 1)
        result = GroupResult("", index, 1, True, list(map(float, passed)), passed, not passed[0])
        stream._sampler.update([result])
        stream._pass_rates[""].add(result)

    plain = TaskStream(job.sources, 0, GROUPS)
    plain.draw()
    report(f"{GROUPS} draws without it", lambda: [plain.draw() for _ in range(GROUPS)])
    drawn = report(f"{GROUPS} draws", lambda: [stream.draw() for _ in range(GROUPS)])
    episodes = [[Experience([], reward=1.0)]] * SAMPLES
    groups = [Group(source, task, Status(True, {}), episodes) for source, task in drawn]
    report("their results", lambda: stream.finish_batch(groups, job.algorithm.has_signal))
    report("saving", lambda: stream.save(folder))
    report("restoring", lambda: stream.restore(folder, 1))
    report("writing the pass rates", stream.write_pass_rates)
    for name in STATE_FILE, "pass_rates.jsonl":
        print(f"{name}: {(folder / name).stat().st_size / 1e6:.0f} MB")
    rates = stream._pass_rates[""]
    print(f"each rank: {sys.getsizeof(stream._sampler._records['']) / 1e6:.1f} MB")
    first_rank_bytes = rates._records.nbytes + sys.getsizeof(rates._locations._numbers)
    print(f"the first rank besides: {first_rank_bytes / 1e6:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    with tempfile.TemporaryDirectory() as name:
        measure(Path(name), parser.parse_args().rows)
