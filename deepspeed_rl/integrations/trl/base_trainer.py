"""What the trainers share: the surface of transformers' `Trainer`, on top of ours."""

import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence, Sized
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import transformers
from accelerate.utils import DistributedType
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader
from transformers import BitsAndBytesConfig, PreTrainedModel, TrainerState
from transformers.trainer_utils import TrainOutput, align_special_tokens

from deepspeed_rl.config.reading import Config, list_written_keys, read_config
from deepspeed_rl.config.settings import LoraSettings
from deepspeed_rl.data.locate import Data
from deepspeed_rl.distributed import collectives, zero
from deepspeed_rl.errors import InputError, warn_once
from deepspeed_rl.integrations.trl.accelerator import Accelerator
from deepspeed_rl.integrations.trl.callbacks.callback_host import CallbackOrClass
from deepspeed_rl.integrations.trl.callbacks.late_changes import (
    announce_changed_fields,
    read_copied_field,
    refuse_assignment,
)
from deepspeed_rl.integrations.trl.configs.base_config import BaseConfig, merge_sections
from deepspeed_rl.integrations.trl.configs.foreign_config import adopt_config
from deepspeed_rl.integrations.trl.configs.schedule import Schedule
from deepspeed_rl.integrations.trl.model import loading
from deepspeed_rl.integrations.trl.model.held_model import HeldModel
from deepspeed_rl.integrations.trl.model.master_weights import MasterWeights
from deepspeed_rl.integrations.trl.output.checkpoint_writer import CheckpointWriter
from deepspeed_rl.integrations.trl.output.checkpoints import TRAINER_STATE_FILE
from deepspeed_rl.integrations.trl.output.hub import HubRepo
from deepspeed_rl.integrations.trl.output.resuming import (
    FolderChange,
    ResumePoint,
    find_resume_point,
    follow_stored_run,
    has_earlier_release_finished,
)
from deepspeed_rl.integrations.trl.output.saving import SavingTrainer
from deepspeed_rl.model.inference_model import find_language_model
from deepspeed_rl.monitoring.folder import RunFolder
from deepspeed_rl.monitoring.logs import Metrics
from deepspeed_rl.trainer.callbacks import Callback, RunState
from deepspeed_rl.trainer.trainer import Trainer

if TYPE_CHECKING:
    from peft import LoraConfig, PeftModel

logger = logging.getLogger(__name__)

EvalData = Data | Mapping[str, Data]


class BaseTrainer(SavingTrainer):
    """A subclass sets `config_class`, and defines `_build_objects` and `_convert_metrics`.

    After this constructor it may read `args`, `processing_class` and `model_config`, and replace
    `train_dataset`. It should not read `model`, which may have to be loaded for that.
    """

    config_class: ClassVar[type[BaseConfig]]
    # These go to `from_pretrained` of a tokenizer that the script has not passed.
    tokenizer_options: ClassVar[dict[str, Any]] = {}
    is_fsdp_enabled = False
    _checkpoint_writer: CheckpointWriter | None = None

    def __init__(
        self,
        model: "str | PreTrainedModel | PeftModel",
        args: BaseConfig | None = None,
        train_dataset: Data | None = None,
        eval_dataset: EvalData | None = None,
        processing_class: loading.ProcessingClass | None = None,
        callbacks: Sequence[CallbackOrClass] | None = None,
        optimizers: tuple[Optimizer | None, LRScheduler | None] = (None, None),
        peft_config: "LoraConfig | None" = None,
        quantization_config: BitsAndBytesConfig | None = None,
    ) -> None:
        self._method_name = self.config_class.__name__.removesuffix("Config")
        if args is None:
            is_name = isinstance(model, str | os.PathLike)
            name = model if is_name else find_language_model(model).config.name_or_path
            args = self.config_class(f"{Path(str(name)).name}-{self._method_name}")
        args = adopt_config(args, self.config_class)
        args.check_fields()
        if args.world_size > 1:
            collectives.init_process_group(args.device)
        self.args = args
        self.accelerator = Accelerator(args)
        self.train_dataset = train_dataset
        self.eval_dataset = eval_dataset
        self.optimizer, self.lr_scheduler = optimizers

        self._held = HeldModel(model, args, peft_config, quantization_config)
        if not self._held.prefers_name():
            self._held.get()
        if not self._held.is_sharded_in_training():
            self._held.move_to_device()
        self.model_config = self._held.load_config()
        self.processing_class = processing_class or self._load_processing_class()
        tokenizer = loading.get_tokenizer(self.processing_class)
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token

        self._hub = HubRepo()
        if args.should_save:
            loading.create_folder(self._output_dir)
            if args.push_to_hub:
                self._hub.create(args)
        self._init_callbacks(callbacks)

    def _build_objects(self, eval_dataset: EvalData | None) -> dict[str, Any]:
        """Returns keyword arguments of our `Trainer`, such as `data`, `eval_data` and `reward`."""
        raise NotImplementedError

    def _build_rl_defaults(self) -> dict[str, Any]:
        """Returns the part of the `rl` block that follows from the constructor's arguments."""
        return {}

    def _count_rows(self) -> int | None:
        return len(self.train_dataset) if isinstance(self.train_dataset, Sized) else None

    @property
    def model(self) -> "PreTrainedModel | PeftModel":
        run = self._get_run()
        return run.model if run else self._held.get()

    @model.setter
    def model(self, model: "PreTrainedModel | PeftModel") -> None:
        run = self._get_run()
        if not run:
            self._held.replace(model)
        elif model is not run.model:
            raise InputError("trainer.model cannot be replaced during training.")

    @property
    def model_wrapped(self) -> "PreTrainedModel | PeftModel":
        return self.model

    @property
    def is_deepspeed_enabled(self) -> bool:
        return self.accelerator.distributed_type == DistributedType.DEEPSPEED

    def __setattr__(self, name: str, value: object) -> None:
        refuse_assignment(vars(self).get("args"), name, value)
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        with suppress(KeyError):
            return read_copied_field(vars(self).get("args"), name)
        hint = " Use processing_class." if name == "tokenizer" else ""
        if hasattr(transformers.Trainer, name):
            hint = " Only transformers' own trainer has it."
        raise AttributeError(f"deepspeed_rl's {type(self).__name__} has no {name!r}.{hint}")

    def train(
        self,
        resume_from_checkpoint: bool | str | os.PathLike[str] | None = None,
        trial: None = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> TrainOutput:
        """Trains the model that the trainer holds. All ranks call it.

        Args:
            resume_from_checkpoint: A checkpoint's folder, or True for the last in `output_dir`.
                Otherwise training starts anew, and an earlier run moves to `output_dir/earlier/`.
            trial: It must be None.
            ignore_keys_for_eval: It has no effect, since no predictions are gathered.
        """
        if trial is not None:
            raise InputError("train's trial is not supported. Make a new trainer for each trial.")
        collectives.init_process_group(self.args.device)
        point = collectives.run_on_rank0(
            lambda: find_resume_point(self._output_dir, resume_from_checkpoint)
        )
        eval_dataset = self.eval_dataset if self._may_evaluate() else None
        schedule = self.args.plan_schedule(collectives.get_world_size(), self._count_rows())
        config, optimizer_arguments = self._build_training_config(eval_dataset)
        stored = collectives.run_on_rank0(point.read_identity) if point else {}
        if point and collectives.run_on_rank0(
            lambda: has_earlier_release_finished(self._output_dir, point, config.rl.steps)
        ):
            return self._open_finished_run(point, schedule)
        if stored:
            config = follow_stored_run(config, stored, self.args.get_rl_block())
        arguments = self._held.choose_for_training(config, stored) | optimizer_arguments
        is_by_name = isinstance(arguments["model"], str)
        if not is_by_name:
            align_special_tokens(arguments["model"], self.processing_class)
            self._warn_of_16_bit_weights(arguments["model"])
        if self._held.is_trained and not point:
            logger.warning("Training goes on from the trained weights, with a new optimizer state.")

        with self._send_events(schedule) as events:
            writer = self._run(config, eval_dataset, arguments, point, events)
            if not writer.has_started and point and point.checkpoint:
                # The run had finished, so nothing has restored its state.
                self.state = TrainerState.load_from_json(str(point.checkpoint / TRAINER_STATE_FILE))
            if is_by_name:
                self._held.take_weights(RunFolder(str(self._output_dir)).final, is_by_name)
            if not writer.has_started:
                events.begin_finished_run()
            output = events.log_summary()
            best = self.state.best_model_checkpoint
            if best and self.args.load_best_model_at_end:
                self._held.take_weights(Path(best).absolute(), is_by_name)
            writer.keep_only_best()
            if not (is_by_name and self._held.is_sharded_in_training()):
                self._held.move_to_device()
            events.end()
        self._hub.wait()
        return output

    def evaluate(
        self,
        eval_dataset: EvalData | str | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> dict[str, float]:
        """Evaluates the weights that the trainer holds now. All ranks call it.

        Args:
            eval_dataset: Rows, several sets by name, or the name of one of the trainer's own sets.
            ignore_keys: It has no effect, since no predictions are gathered.
            metric_key_prefix: The metrics' names begin with it.
        """
        if eval_dataset is None:
            eval_dataset = self.eval_dataset
        elif isinstance(eval_dataset, str) and isinstance(self.eval_dataset, Mapping):
            eval_dataset = self.eval_dataset.get(eval_dataset, eval_dataset)
        if eval_dataset is None:
            raise InputError("There is nothing to evaluate on. Pass an eval_dataset.")
        if self._events and self._events.run:
            metrics = self._events.evaluate(eval_dataset)
        else:
            metrics = self._evaluate_held_model(eval_dataset)
        return self._report_evaluation(metrics, metric_key_prefix, eval_dataset)

    def get_num_trainable_parameters(self) -> int:
        weights = self.model.parameters()
        return sum(
            zero.get_full_shape(weight).numel() for weight in weights if weight.requires_grad
        )

    def get_learning_rates(self) -> list[float]:
        if self.optimizer is None:
            raise InputError(
                "There is no optimizer outside training. state.log_history has the learning rates."
            )
        return [group["lr"] for group in self.optimizer.param_groups]

    def num_examples(self, dataloader: DataLoader[Any]) -> int:
        if not isinstance(dataloader.dataset, Sized):
            raise InputError("num_examples cannot count the rows of a stream.")
        return len(dataloader.dataset)

    def end(self) -> None:
        """Waits for the other ranks, at the end of a script. All ranks call it."""
        self.accelerator.end_training()

    def _announce_reference_adapter(self, model: object) -> None:
        """Call it if the model as it starts is the reference. `model` is the constructor's."""
        if not isinstance(model, str | os.PathLike | PreTrainedModel):
            warn_once(
                "The reference is a frozen copy of the adapter. TRL adds it to the model as the "
                "adapter 'ref', and saves it in ref/. Here it is neither added nor saved."
            )

    def _open_finished_run(self, point: ResumePoint, schedule: Schedule) -> TrainOutput:
        """Takes the model of a run whose settings an earlier release has inferred otherwise."""
        final = RunFolder(str(self._output_dir)).final
        logger.warning(
            "An earlier release has finished this run, so nothing is trained, and its model and "
            "settings are not compared with the script's. trainer.model has the weights of %s.",
            final,
        )
        with self._send_events(schedule) as events:
            self._held.take_weights(final, is_by_name=self._held.loader is not None)
            if not self._held.is_sharded_in_training():
                self._held.move_to_device()
            events.restore_state(point.step)
            events.begin_finished_run()
            output = events.log_summary()
            events.end()
        return output

    def _warn_of_16_bit_weights(self, model: "PreTrainedModel | PeftModel") -> None:
        sizes = {weight.element_size() for weight in model.parameters() if weight.requires_grad}
        if 2 in sizes and not self.is_deepspeed_enabled:
            logger.warning(
                "The trained weights have 16 bits. Their updates add up in fp32, so they may move "
                "further than under TRL without DeepSpeed, which rounds small updates away."
            )

    def _evaluate_held_model(self, eval_dataset: EvalData) -> Metrics:
        config = self._build_config(eval_dataset)
        arguments = self._held.choose_for_evaluation(config)
        if "adapter" in arguments:
            lora = LoraSettings(adapter=arguments.pop("adapter"))
            config = dataclasses.replace(config, rl=dataclasses.replace(config.rl, lora=lora))
        return self._build_trainer(config, eval_dataset, arguments).evaluate(0)

    def _run(
        self,
        config: Config,
        eval_dataset: EvalData | None,
        arguments: dict[str, Any],
        point: ResumePoint | None,
        events: Callback,
    ) -> CheckpointWriter:
        """Runs our `Trainer`. A run that fails before it starts leaves the folder as it was."""
        held = self._held
        is_by_name = isinstance(arguments["model"], str)
        change = FolderChange(self._output_dir, point, held.find_needed_files(is_by_name))
        writer = CheckpointWriter(self, config.rl.checkpoint.keep, change, point, is_by_name)
        self._checkpoint_writer = writer
        master_weights = MasterWeights(None if is_by_name else held.get(), config)
        callbacks = [writer, master_weights, events] if held.trains_fp32() else [writer, events]
        try:
            with ExitStack() as stack:
                collectives.run_on_rank0(change.apply)
                if not is_by_name:
                    stack.enter_context(held.lend(config, point and point.checkpoint))
                    stack.callback(lambda: master_weights.give_to(held.get()))
                self._build_trainer(config, eval_dataset, arguments, callbacks).train()
        except BaseException:
            writer.note_failure()
            master_weights.note_failure()
            raise
        finally:
            writer.close()
            self._checkpoint_writer = None
        return writer

    def _save_requested_checkpoint(self, run: RunState) -> None:
        assert self._checkpoint_writer
        self._checkpoint_writer.save(run)

    def _build_config(
        self, eval_dataset: EvalData | None, replaced: Mapping[str, Any] | None = None
    ) -> Config:
        blocks = self.args.to_deepspeed_config(collectives.get_world_size(), self._count_rows())
        blocks["rl"] = merge_sections(self._build_rl_defaults(), blocks["rl"])
        if self._held.loader and self._held.loader.trusts_code:
            blocks["rl"]["trust_remote_code"] = True
        config = read_config(blocks | dict(replaced or {}), uses_launcher=False)
        # TRL's arguments may be without effect here, where they are so in TRL too.
        written = dict(self.args.get_rl_block())
        if eval_dataset is None:
            # These settings are for a later call of `evaluate`.
            written.pop("eval", None)
        return config.keep_written_keys(list_written_keys(written))

    def _build_training_config(
        self, eval_dataset: EvalData | None
    ) -> tuple[Config, dict[str, Any]]:
        """Returns the config, and the arguments of our `Trainer` that `optimizers` needs."""
        if self.optimizer is None and self.lr_scheduler is None:
            return self._build_config(eval_dataset), {}

        from deepspeed_rl.integrations.trl.configs.given_optimizer import convert_optimizers

        model = self.model
        self._held.forget_name()
        schedule = self.args.plan_schedule(collectives.get_world_size(), self._count_rows())
        blocks, undecayed = convert_optimizers(
            self.optimizer, self.lr_scheduler, model, schedule.total_updates
        )
        return self._build_config(eval_dataset, blocks), {"undecayed": undecayed}

    def _build_trainer(
        self,
        config: Config,
        eval_dataset: EvalData | None,
        model_arguments: dict[str, Any],
        callbacks: Sequence[Callback] = (),
    ) -> Trainer:
        announce_changed_fields(self.args, self._constructor_fields)
        arguments = {"tokenizer": self.processing_class} | model_arguments
        return Trainer(config, callbacks=callbacks, **arguments | self._build_objects(eval_dataset))

    def _load_processing_class(self) -> loading.ProcessingClass:
        loader = self._held.loader
        trusts_code = loader.trusts_code if loader else loading.trusts_remote_code(self.args)
        options = self.tokenizer_options | (loader.location if loader else {})
        return loading.load_processing_class(
            self.model_config, self._held.name, trust_remote_code=trusts_code, **options
        )
