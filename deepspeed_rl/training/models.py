"""The models of a run. Beside the policy, each is loaded only if the algorithm needs it."""

import copy
import logging
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedModel

from ..errors import InputError
from ..model import lora, zero
from ..model.arena import free_bytes
from ..model.attention import stock_attention
from ..model.compatibility import AttentionShape, UnsupportedModel, check_causal, check_packed, remember_shapes
from ..model.loading import UserModel, fingerprint, load_model
from ..model.policy import ActionModel, Critic, Policy, Row
from ..model.saving import copy_to_cpu, save_model
from ..model.twin import replicate
from ..output import files
from ..output.folder import FINAL_MARK
from ..rollout.hf import HFRollout
from ..rollout.hybrid import HybridEngineRollout
from . import ranks
from .deepspeed_config import dtype_of
from .engine import build_engine

if TYPE_CHECKING:
    from .job import Job

logger = logging.getLogger(__name__)

REFERENCE_GAP = 0.02  # in a log-probability; both run the same operations


class Models:
    """`policy` and `critic` are DeepSpeed engines. All four take `(rows, device)`, on all ranks together."""

    def __init__(self, job: "Job", kept_logits: int, is_resumed: bool) -> None:
        rl, algorithm = job.config.rl, job.config.rl.algorithm
        self._job, self.device = job, job.device
        self._strict = rl.strict_load and not is_resumed  # the fingerprint then decides
        torch.manual_seed(rl.seed)  # for adapters, and weights that the checkpoint lacks
        holder, model = self._load(job.model)
        self.start_weights = fingerprint(model)
        self.needs_start_weights = bool(rl.lora or algorithm.kl_coef or lora.adapted_modules(model))
        self.critic: Any = None
        self.reference: Callable[..., Tensor] | None = None
        self.teacher, self.teacher_is_packed = None, True

        if algorithm.advantage == "gae":
            name = algorithm.critic.model
            critic = self._load(job.model_path(name), has_own_head=True).model if name else self._copy(model)
            if rl.lora:
                lora.add_adapter(critic, critic, rl.lora, None, with_reference=False)
            self.critic = self._engine(
                Critic(critic, bool(_packed_shapes(critic, job.device, "the critic"))), job.critic_deepspeed
            )
        if algorithm.teacher:
            teacher = self._load(job.model_path(algorithm.teacher)).model.requires_grad_(False)
            self.teacher_is_packed = bool(_packed_shapes(teacher, job.device, "the teacher"))
            self.teacher = self._engine(self._as_policy(teacher, self.teacher_is_packed), job.deepspeed)
        if rl.lora and lora.adapted_modules(model) and not (is_resumed or lora.is_as_added(model)):
            raise InputError("The model has an adapter, which rl.lora would replace. Remove rl.lora to train that one.")
        self._user = with_adapter(job, UserModel(holder, model), with_reference=bool(algorithm.kl_coef))

        self.rollout_class, shapes = choose_rollout(job, model)
        self.is_packed = shapes is not None
        if algorithm.kl_coef and rl.lora:
            self.reference = self._without_training
        elif algorithm.kl_coef:
            frozen = self._copy(model).requires_grad_(False)
            self.reference = self._engine(self._as_policy(frozen, self.is_packed), job.deepspeed)
        policy = self._as_policy(model, self.is_packed)
        remember_shapes(policy.model, shapes)
        if self.is_packed:
            policy.head.kept_rows = kept_logits
        self.policy = self._engine(policy, job.deepspeed)
        self.trained = {"policy": self.policy} | ({"critic": self.critic} if self.critic else {})
        self._check_reference()

    def weights(self) -> str:
        return fingerprint(self._user.model)

    def save(self, folder: Path) -> None:
        """All ranks call this."""
        self.give_back()
        ranks.meet()
        whole = copy_to_cpu(self._user, wanted=dist.get_rank() == 0)
        ranks.on_first(lambda: write_model(self._job, whole, folder))

    def give_back(self) -> None:
        """On all ranks, at the end. ZeRO-3 has emptied the parameters of a model that was passed in."""
        model = self._user.model
        if isinstance(self._job.model, str) or not any(map(zero.is_sharded, model.parameters())):
            return
        ranks.meet()
        whole = copy_to_cpu(UserModel(model, model), wanted=True)
        copies: dict[Tensor, Tensor] = {}
        for name, parameter in whole.named_parameters(remove_duplicate=False):
            owner, _, leaf = name.rpartition(".")
            module = model.get_submodule(owner)
            if parameter not in copies:  # tied weights stay tied
                needs_grad = getattr(module, leaf).requires_grad
                copies[parameter] = torch.nn.Parameter(parameter.to(self.device), needs_grad)
            setattr(module, leaf, copies[parameter])

    def _load(self, source: Any, has_own_head: bool = False) -> UserModel:
        """Under ZeRO-3 the parameters stay mapped from their files, until `build_engine` shards them one by one."""
        loaded = load_model(source, dtype_of(self._job.deepspeed), self._strict, has_own_head)
        if self._job.stage < 3 or dist.get_world_size() == 1 or not isinstance(source, str):
            loaded.model.to(self.device)
        for buffer in loaded.model.buffers():
            buffer.data = buffer.data.to(self.device)
        return loaded

    @torch.no_grad()
    def _check_reference(self) -> None:
        """Before a checkpoint is loaded, the two must be one function."""
        if self.reference:
            ranks.meet()
            rows = [Row(np.arange(4, 12), np.arange(8) > 0)]
            with torch.compiler.set_stance("force_eager"):
                gap = (self.policy(rows, self.device)[0] - self.reference(rows, self.device)[0]).abs().max()
            if not gap <= REFERENCE_GAP:
                raise InputError(
                    f"Before any training, the policy and its reference differ by {float(gap):.3g} in log-probability, "
                    "so the KL would be to another model. Pass a model without hooks or a merged adapter, or set "
                    "rl.algorithm.kl_coef to 0."
                )

    def _copy(self, model: PreTrainedModel) -> PreTrainedModel:
        """Of the policy as it starts. Weights that its files lack are drawn as they were for the policy."""
        if not isinstance(self._job.model, str):
            return copy.deepcopy(model)
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(self._job.config.rl.seed)
            return self._load(self._job.model).model

    def _as_policy(self, model: PreTrainedModel, is_packed: bool) -> Policy:
        rl = self._job.config.rl
        return Policy(model, rl.sampling.temperature, is_packed, rl.rollout.fp32_head)

    def _engine(self, module: ActionModel, config: dict[str, Any]) -> Any:
        rl = self._job.config.rl
        compiled = self.device.type == "cuda" if rl.compile is None else rl.compile
        return build_engine(module, config, compiled, self._job.is_checkpointed)

    def _without_training(self, rows: Sequence[Row], device: torch.device) -> Tensor:
        with lora.as_reference(self.policy.module.model):
            return self.policy(rows, device)


def with_adapter(job: "Job", given: UserModel, with_reference: bool = False) -> UserModel:
    """That of `rl.lora`, or the one that the model came with, or none."""
    (holder, model), settings = given, job.config.rl.lora
    if settings:
        trained = settings.adapter and job.model_path(settings.adapter)
        holder = holder.get_base_model() if lora.wrapper_in(holder) else holder
        return UserModel(lora.add_adapter(holder, model, settings, trained, with_reference), model)
    return UserModel(lora.own_adapter(holder, model), model) if lora.adapted_modules(model) else given


def write_model(job: "Job", holder: Any, folder: Path) -> None:
    """The folder appears whole or not at all. What the user has added to an earlier one, such as a card, stays."""
    is_merged = job.config.rl.lora and job.config.rl.lora.merge
    with files.writing(folder):
        shutil.rmtree(files.partial(folder), ignore_errors=True)
        original = job.model if isinstance(job.model, str) else None
        save_model(lora.merge(holder) if is_merged else holder, job.tokenizer, files.partial(folder), original)
        if folder.is_dir():
            new = {path.name for path in files.partial(folder).iterdir()} - {"README.md"}
            ours = shutil.ignore_patterns(*new, "model*.safetensors*", "adapter_*", "config.json", FINAL_MARK)
            shutil.copytree(
                folder, files.partial(folder), symlinks=True, dirs_exist_ok=True,
                ignore=lambda place, names: ours(place, names) if Path(place) == folder else (),
            )  # fmt: skip
        files.publish(folder)


def choose_rollout(job: "Job", model: PreTrainedModel) -> tuple[Any, dict[str, AttentionShape] | None]:
    """The engine's class and, if the model can run packed, its attention's shapes."""
    is_hybrid = job.engine_class is HybridEngineRollout
    shapes = _packed_shapes(model, job.device, "this model", "the 'hf' engine and " * is_hybrid)
    return HFRollout if is_hybrid and not shapes else job.engine_class, shapes


def _packed_shapes(
    model: PreTrainedModel, device: torch.device, name: str, also: str = ""
) -> dict[str, AttentionShape] | None:
    if model.device != device:  # the check needs whole weights: for a moment on the device if they fit, else here
        place = device if 1.5 * sum(p.nbytes for p in model.parameters()) < free_bytes(device) else model.device
        model = replicate(model, stock_attention(model), lambda parameter: parameter.data.to(place)).to(place)
    try:
        return check_packed(model)
    except UnsupportedModel as reason:
        check_causal(model)
        logger.warning("Falling back to %sunpacked batches, which are slower, for %s: %s.", also, name, reason)
        return None
