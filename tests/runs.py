"""Configs and helpers for runs that are stopped, resumed and compared."""

import copy
import shutil

import pytest
import tiny
import user_code

from deepspeed_rl import Callback, Trainer

# The number of groups in a step of `make_staleness_config`.
GROUPS_PER_STEP = 8

ADAM = {"type": "AdamW", "params": {"lr": 3e-3, "weight_decay": 0.1}}


def make_resumable_config(project, folder, stage, steps=8, optimizer=ADAM, **rl):
    """Returns a config for several epochs, with state in the optimizer and the scheduler."""
    config = tiny.config(project, folder)
    config["optimizer"] = copy.deepcopy(optimizer)
    config["gradient_clipping"] = 1.0
    config["scheduler"] = {"type": "StepLR", "params": {"step_size": 2, "gamma": 0.8}}
    config["zero_optimization"] |= {"stage": stage, "stage3_param_persistence_threshold": 40}
    config["rl"] |= {
        "steps": steps,
        "checkpoint": {"every": 2},
        "reward_workers": 0,
        "rollout": {"kv_cache_tokens": 4096},
    }
    config["rl"] |= rl
    return config


def make_staleness_config(project, folder, max_staleness, seed=0, **workflow_args):
    """Returns a config whose episodes take random times, may fail, and log their start and end."""
    config = tiny.config(project, folder)
    config["optimizer"]["params"]["lr"] = 1e-3
    del config["rl"]["data"]
    del config["rl"]["reward"]
    config["rl"] |= {
        "workflow": f"{user_code.__file__}:unruly",
        "workflow_args": {"log": f"{folder}.log"} | workflow_args,
        "max_staleness": max_staleness,
        "max_failure_rate": 0.9,
        "prompts_per_step": GROUPS_PER_STEP,
        "steps": max_staleness + 3,
        "seed": seed,
        "sampling": {"max_new_tokens": 40, "n_samples_per_prompt": 2, "eos_token_ids": []},
    }
    return config


def with_rl_keys(config, **rl):
    """Returns a copy of the config with these keys of its "rl" block replaced."""
    changed = copy.deepcopy(config)
    changed["rl"] |= rl
    return changed


def in_second_folder(config, **rl):
    """Returns a copy of the config for another folder, whose name has a glob's characters."""
    return with_rl_keys(config, output_dir=config["rl"]["output_dir"] + " [whole]+", **rl)


class Crash(Callback):
    """Raises ZeroDivisionError after the update of one step."""

    def __init__(self, step):
        self.step = step

    def on_step(self, state):
        if state.step == self.step:
            raise ZeroDivisionError


def crash(config, step, **objects):
    """Trains until a crash in this step."""
    with pytest.raises(ZeroDivisionError):
        Trainer(config, callbacks=[Crash(step)], **objects).train()


class CopyFolder(Callback):
    """Copies a run's folder after the update of one step."""

    def __init__(self, step, folder, target):
        self.step = step
        self.folder = folder
        self.target = target

    def on_step(self, state):
        if state.step == self.step:
            shutil.copytree(self.folder, self.target)


def train_and_copy(config, step):
    """Trains to the end. Returns the metrics, and the config of a copy that `crash` would leave."""
    stopped = in_second_folder(config)
    copier = CopyFolder(step, config["rl"]["output_dir"], stopped["rl"]["output_dir"])
    return Trainer(config, callbacks=[copier]).train(), stopped


async def run_two_turns(task, model):
    first = await model.generate(task.prompt_ids)
    second = await model.generate([*task.prompt_ids, *first.completion.generated_ids, 5, 6])
    return model.experiences(float(len(second.text)))
