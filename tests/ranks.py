"""Starts ranks as a launcher would, but forks them from a process that has done the imports."""

import hashlib
import json
import multiprocessing.forkserver
import os
import runpy
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
import simulated_gpu
import tiny
import torch
from tiny import ON_GPU, free_port

# On a real GPU the imports start CUDA, which a fork cannot use.
CAN_FORK = not ON_GPU or simulated_gpu.is_active()
CONTEXT = multiprocessing.get_context("forkserver" if CAN_FORK else "spawn")
CONTEXT.set_forkserver_preload(["preloaded"])


def command_line(*arguments):
    from deepspeed_rl.cli import main

    main(list(map(str, arguments)))


def run_script(path, *arguments):
    """Runs a script with the arguments that DeepSpeed's launcher would give it."""
    local_rank = f"--local_rank={os.environ['LOCAL_RANK']}"
    sys.argv = [str(tiny.ROOT / path), local_rank, *map(str, arguments)]
    runpy.run_path(sys.argv[0], run_name="__main__")


def train_each(configs):
    from deepspeed_rl import Trainer

    for config in configs:
        Trainer(config).train()


def train_with_graphs(configs):
    """Trains without torch.compile, which is slow, and checks that decoding replays graphs."""
    import captures

    from deepspeed_rl.kernels import fallbacks

    graphs = captures.watch_graphs(setattr)
    for config in configs:
        rl = config["rl"]
        rl["compile"] = False
        rl["rollout"] = {"compile": False, "kv_cache_tokens": 4096} | rl.get("rollout", {})
        graphs.clear()
        train_each([config])
        # The other ranks may have had nothing to decode.
        assert any(graph.replays for graph in graphs) or os.environ["RANK"] != "0"
        assert not fallbacks.failed


def _rank(function, arguments, environment, log):
    os.environ.update(environment)
    with open(log, "a") as file:
        for stream in 1, 2:
            os.dup2(file.fileno(), stream)
    function(*arguments)


class Ranks:
    """Ranks without a launcher that watches them. Leaving the `with` kills those that are left."""

    def __init__(self, count, function, *arguments, **environment):
        if ON_GPU and torch.cuda.device_count() < count:
            pytest.skip(f"needs {count} GPUs")
        if CAN_FORK:
            with mock.patch.dict(os.environ, tiny.environment(on_cpu=not ON_GPU), clear=True):
                multiprocessing.forkserver.ensure_running()
        self._log = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        shared = {
            "WORLD_SIZE": str(count),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
        } | environment
        self.processes = [
            CONTEXT.Process(
                target=_rank,
                args=(
                    function,
                    arguments,
                    shared | {"RANK": str(i), "LOCAL_RANK": str(i)},
                    self._log.name,
                ),
            )
            for i in range(count)
        ]
        for process in self.processes:
            process.start()

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def is_running(self):
        return any(process.is_alive() for process in self.processes)

    def wait_until(self, condition):
        deadline = time.monotonic() + 180
        while not condition():
            assert (self.is_running() or condition()) and time.monotonic() < deadline, self.output
            time.sleep(0.002)

    def wait(self, seconds=600):
        """Returns the exit codes."""
        deadline = time.monotonic() + seconds
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        assert not self.is_running(), self.output
        return [process.exitcode for process in self.processes]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()


def start(count, config, *arguments, **environment):
    """Starts the command line on `count` ranks."""
    path = Path(config["rl"]["output_dir"] + ".json")
    path.write_text(json.dumps(config))
    return Ranks(count, command_line, "--config", path, *arguments, **environment)


def succeed(ranks):
    with ranks:
        assert not any(ranks.wait()), ranks.output[-6000:]
    return ranks.output


def train(count, *configs):
    """In a test marked gpu, each rank has a GPU and decodes in graphs."""
    return succeed(Ranks(count, train_with_graphs if ON_GPU else train_each, configs))


def logged_steps(config):
    path = Path(config["rl"]["output_dir"], "metrics.jsonl")
    return path.read_text().count('"loss"') if path.exists() else 0


def outcome(config):
    """Returns all that two runs of one config must have in common."""
    folder = Path(config["rl"]["output_dir"])
    rows = tiny.read_lines(folder / "metrics.jsonl")
    (weights,) = folder.glob("final/*.safetensors")
    return {
        "metrics": [
            {k: v for k, v in row.items() if not k.startswith("time/") and "_per_s" not in k}
            for row in rows
        ],
        "samples": tiny.read_lines(folder / "samples.jsonl"),
        "weights": hashlib.sha256(weights.read_bytes()).hexdigest(),
    }


def outcome_without_work(config):
    """Leaves out the engine's counts, which depend on timing if extra groups decode."""
    result = outcome(config)
    result["metrics"] = [
        {k: v for k, v in row.items() if not k.startswith("rollout/")} for row in result["metrics"]
    ]
    return result


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
