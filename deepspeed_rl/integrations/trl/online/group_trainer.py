"""What `GRPOTrainer` and `RLOOTrainer` add to `OnlineTrainer`: a reference, the routers' loss."""

from typing import Any

from transformers import PreTrainedModel

from deepspeed_rl.distributed import collectives
from deepspeed_rl.errors import InputError, warn_once
from deepspeed_rl.integrations.trl.base_trainer import EvalData
from deepspeed_rl.integrations.trl.configs.base_config import merge_sections
from deepspeed_rl.integrations.trl.model.model_settings import find_balance_coef
from deepspeed_rl.integrations.trl.model.original import OriginalReference
from deepspeed_rl.integrations.trl.online.group_config import GroupConfig
from deepspeed_rl.integrations.trl.online.online_trainer import OnlineTrainer


class GroupTrainer(OnlineTrainer):
    args: GroupConfig
    _reference: PreTrainedModel | None = None
    _original: OriginalReference | None = None

    @property
    def ref_model(self) -> PreTrainedModel | None:
        """None without a KL term or with an adapter, as in TRL."""
        if self._reference is None and self._original and not self._original.is_peft_model:
            # TRL has a copy of the model here, and we make ours only in a run.
            raise AttributeError
        return self._reference

    @ref_model.setter
    def ref_model(self, model: PreTrainedModel) -> None:
        if self._get_run():
            raise InputError("trainer.ref_model cannot be replaced during training.")
        self._reference = model

    def _check_arguments(self, model: object, peft_config: object) -> None:
        """Refuses in the constructor what `train` would."""
        self.args.to_deepspeed_config(collectives.get_world_size(), self._count_rows())
        self._find_balance_coef()
        has_adapter = hasattr(model, "peft_config") or self.args.get_rl_block().get("lora")
        if self.args.sync_ref_model and (peft_config or has_adapter):
            raise InputError(
                "sync_ref_model needs a copy of the model, and with an adapter there is none."
            )

    def _load_reference(self, model: object, peft_config: object) -> None:
        if self.args.beta:
            self._announce_reference_adapter(model)
        if not peft_config and self._has_trls_reference():
            self._original = OriginalReference(self._held, model, self.args)
            self._reference = self._original.load()

    def _has_trls_reference(self) -> bool:
        """False without a KL term, or if our own settings choose the reference."""
        rl = self.args.get_rl_block()
        algorithm = rl.get("algorithm") or {}
        is_chosen = rl.get("lora") is not None or algorithm.get("reference")
        return bool(algorithm.get("kl_coef", self.args.beta)) and not is_chosen

    def _build_rl_defaults(self) -> dict[str, Any]:
        defaults = super()._build_rl_defaults()
        args = self.args
        has_routers = hasattr(self.model_config.get_text_config(), "output_router_logits")
        is_off_policy = args.batches_per_generation > args.gradient_accumulation_steps
        if has_routers and is_off_policy and not self._find_balance_coef():
            # After an update, TRL's routers may choose other experts than the sampler's did.
            return merge_sections(defaults, {"rollout": {"routing_replay": False}})
        return defaults

    def _build_objects(self, eval_dataset: EvalData | None) -> dict[str, Any]:
        objects = super()._build_objects(eval_dataset)
        if self._has_trls_reference():
            if self._original and self._reference is None:
                self._reference = self._original.load_if_changed()
            objects["reference"] = self._reference
            if self.args.sync_ref_model and self._held.is_trained and self._reference is None:
                warn_once(
                    "After train(), the reference is back at its start. TRL keeps what "
                    "sync_ref_model has made of it."
                )
        elif self.args.beta and self._reference is not None:
            raise InputError(
                "trainer.ref_model has no effect, since the config's rl block chooses the "
                "reference or turns it off. Remove one."
            )
        return objects

    def _find_balance_coef(self) -> float:
        coefficient = find_balance_coef(self.model_config, self.args.router_aux_loss_coef) or 0.0
        if coefficient:
            warn_once(
                f"router_aux_loss_coef is {coefficient}. Here, the auxiliary loss balances each "
                "layer over a generation's completions, and tokens keep the sampler's experts. In "
                "TRL it balances all layers together, over each batch with its prompts."
            )
        return coefficient
