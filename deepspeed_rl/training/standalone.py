"""Evaluation and export, which need a checkpoint's weights and no optimizer."""

import dataclasses
import logging
import math
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.distributed as dist

from ..errors import InputError, printable
from ..model import lora
from ..model.attention import stock_attention
from ..model.compatibility import remember_shapes
from ..model.loading import UserModel, as_user_model, fingerprint, load_model
from ..model.saving import copy_to_cpu
from ..model.twin import language_model, replicate
from ..output import identity
from ..output.checkpoints import Checkpoint
from ..output.folder import RunFolder
from . import memory, ranks
from .callbacks import Callbacks, RunState
from .deepspeed_config import dtype_of
from .engine_state import trained_weights
from .eval_metrics import eval_metrics
from .job import Job
from .metrics import samples
from .models import choose_rollout, with_adapter, write_model
from .rollouts import launch_rewards, start_rollouts
from .watch import Watch

logger = logging.getLogger(__name__)


def _choose(job: Job, folder: RunFolder, name: int | str | None) -> Checkpoint | None:
    if name is None:
        record = folder.record()
        is_its_model = (
            record and isinstance(job.model, str) and record["settings"]["rl.model"] == job.identity["rl.model"]
        )
        name = "last" if is_its_model and folder.checkpoints.steps() else 0
        if is_its_model and not name and folder.final.exists():
            key = "rl.lora.adapter" if (folder.final / "adapter_config.json").exists() else "rl.model"
            raise InputError(f"{folder.path} has no checkpoint. Add --set {key}={folder.final} --eval-only 0.")
        if not name and isinstance(job.model, str):
            logger.info("%s has no checkpoint of this model, so it is evaluated as it is.", folder.path)
    return None if str(name) == "0" else folder.checkpoints.choose(name, folder.history())


def _trained(job: Job, folder: RunFolder, checkpoint: Checkpoint) -> UserModel:
    """A model of its own on the CPU, in the precision that it was trained in."""
    saved, is_given = checkpoint.manifest["settings"], not isinstance(job.model, str)
    changes = identity.changes(saved, job.identity)
    if wrong := [text for key, text in changes.items() if key.startswith("rl.lora") and identity.FIXED.fullmatch(key)]:
        raise InputError(f"{checkpoint.path} does not belong to this config: {'; '.join(wrong)}.")
    source = copy_to_cpu(as_user_model(job.model), wanted=True) if is_given else job.model
    holder, model = load_model(source, getattr(torch, saved["precision"]), strict=False)
    weights = {name.removeprefix("model."): each for name, each in trained_weights(checkpoint.path / "policy").items()}
    is_replaced = all(name in weights and weights[name].shape == p.shape for name, p in model.named_parameters())
    if not (is_given and is_replaced) and fingerprint(model) != (folder.record() or {}).get("start_weights"):
        raise InputError(f"{checkpoint.path} does not belong to this config: its run started from other weights.")
    if is_given:  # the copy is frozen
        for ours, theirs in zip(model.parameters(), language_model(job.model).parameters(), strict=True):
            ours.requires_grad_(theirs.requires_grad)
    holder = with_adapter(job, UserModel(holder, model)).holder
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    if stray := [name for name, each in weights.items() if ".lora_" in name and shapes.get(name) != each.shape]:
        raise InputError(f"{checkpoint.path} does not belong to this config: its adapter differs in {stray[0]}.")
    model.load_state_dict(weights, strict=False)
    return UserModel(holder, model)


def export(job: Job, name: int | str) -> Path:
    folder = job.run_folder()
    checkpoint = folder.checkpoints.choose(name, folder.history())
    target = folder.path / "exports" / checkpoint.path.name
    write_model(job, _trained(job, folder, checkpoint).holder, target)
    logger.info("The model of step %d is in %s", checkpoint.step, target)
    return target


def evaluate(
    job: Job, name: int | str | None, callbacks: Callbacks, watch: Watch, stack: ExitStack
) -> dict[str, float]:
    rl, folder, state = job.config.rl, job.run_folder(), RunState(dist.get_rank())
    if not job.evaluates:
        raise InputError("There is nothing to evaluate on. Set rl.data.eval, or rl.env.eval_episodes.")
    checkpoint = ranks.on_first(lambda: _choose(job, folder, name))
    weights, state.step = (str(checkpoint.path), checkpoint.step) if checkpoint else (job.model_name, 0)
    logger.info("Evaluating %s", weights or "the model")
    launch_rewards(job, stack)
    with memory.explaining("loading"):
        source = _trained(job, folder, checkpoint).model if checkpoint else job.model
        holder, model = load_model(source, dtype_of(job.deepspeed), rl.strict_load)
        if not checkpoint and rl.lora and rl.lora.adapter and not lora.adapted_modules(model):
            with_adapter(job, UserModel(holder, model))
        model.to(job.device)
        rollout_class, shapes = choose_rollout(job, model)
        model = replicate(model, stock_attention(model))
        remember_shapes(model, shapes)
        _, collector = start_rollouts(job, model, rollout_class, watch, stack)
    start = ranks.now()
    with memory.explaining("decoding"):
        groups = collector.evaluate()
    state.metrics = eval_metrics(groups, job.sources, rl.eval) | {"time/eval": ranks.now() - start}
    callbacks.call("on_evaluation", state)
    if state.rank == 0:
        result = {"step": state.step, "weights": weights, "sampling": dataclasses.asdict(rl.eval_sampling)}
        result |= {"pass_reward": rl.eval.pass_reward, "pass_on": rl.eval.pass_on}
        metrics = {key: value if math.isfinite(value) else None for key, value in state.metrics.items()}
        place = folder.log_evaluation(result | metrics, samples(groups, job.sources, job.vocabulary))
        logger.info("The result and its samples are in %s", place)
    return state.metrics


def table(metrics: dict[str, float]) -> str:
    width = max(map(len, metrics))
    return "\n".join(printable(f"{key:<{width}}  {value:.4g}") for key, value in sorted(metrics.items()))
