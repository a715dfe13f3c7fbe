"""From a checkpoint's weights, or the policy at the end, to a folder for `from_pretrained`."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from ..config.reading import Config
from ..config.settings import Settings
from ..errors import InputError
from ..model import lora
from ..model.loading import StartingModel, UserModel, as_user_model, fingerprint, load_model
from ..model.saving import add_layers, copy_to_cpu, save_model
from ..model.twin import language_model
from ..output import files
from ..output.folder import FINAL_MARK, RunFolder
from ..training.models import with_adapter
from . import identity
from .engine_state import trained_weights
from .store import Checkpoint


def trained_model(
    config: Config, start: StartingModel, settings: dict[str, Any], folder: RunFolder, checkpoint: Checkpoint
) -> UserModel:
    """A model of its own on the CPU, in the precision that it was trained in."""
    saved, is_given = checkpoint.manifest["settings"], start.is_object
    changes = identity.changes(saved, settings)
    if wrong := [text for key, text in changes.items() if key.startswith("rl.lora") and identity.FIXED.fullmatch(key)]:
        raise InputError(f"{checkpoint.path} does not belong to this config: {'; '.join(wrong)}.")
    source = copy_to_cpu(as_user_model(start.source), wanted=True) if is_given else start.source
    holder, model = load_model(
        source,
        getattr(torch, saved["precision"]),
        strict=False,
        with_tower=bool(start.images),
        quantized_on=start.quantized_on,
    )
    weights = {name.removeprefix("model."): each for name, each in trained_weights(checkpoint.path / "policy").items()}
    is_replaced = all(name in weights and weights[name].shape == p.shape for name, p in model.named_parameters())
    if not (is_given and is_replaced) and fingerprint(model) != (folder.record() or {}).get("start_weights"):
        raise InputError(f"{checkpoint.path} does not belong to this config: its run started from other weights.")
    if is_given:  # the copy is frozen
        for ours, theirs in zip(model.parameters(), language_model(start.source).parameters(), strict=True):
            ours.requires_grad_(theirs.requires_grad)
    holder = with_adapter(config, start, UserModel(holder, model)).holder
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    if stray := [name for name, each in weights.items() if ".lora_" in name and shapes.get(name) != each.shape]:
        raise InputError(f"{checkpoint.path} does not belong to this config: its adapter differs in {stray[0]}.")
    model.load_state_dict(weights, strict=False)
    return UserModel(holder, model)


def write_model(rl: Settings, start: StartingModel, parts: Iterable[Any], folder: Path) -> None:
    """The folder appears whole or not at all. What the user has added to an earlier one, such as a card, stays.

    `parts` has the model's holder, or what `oversized.in_parts` gives.
    """
    is_merged = rl.lora and rl.lora.merge
    with files.writing(folder):
        shutil.rmtree(files.partial(folder), ignore_errors=True)
        original = None if start.is_object else start.source
        holders = map(lora.merge, parts) if is_merged else iter(parts)
        save_model(next(holders), start.tokenizer, files.partial(folder), original)
        for holder in holders:
            add_layers(holder, files.partial(folder))
        if folder.is_dir():
            new = {path.name for path in files.partial(folder).iterdir()} - {"README.md"}
            ours = shutil.ignore_patterns(*new, "model*.safetensors*", "adapter_*", "config.json", FINAL_MARK)
            shutil.copytree(
                folder, files.partial(folder), symlinks=True, dirs_exist_ok=True,
                ignore=lambda place, names: ours(place, names) if Path(place) == folder else (),
            )  # fmt: skip
        files.publish(folder)
