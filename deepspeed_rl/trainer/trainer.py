"""`Trainer`, the class that users call."""

import logging
import os
import signal
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deepspeed_rl.checkpoint.export import write_model
from deepspeed_rl.config.reading import Config, read_config
from deepspeed_rl.config.settings import LoraSettings
from deepspeed_rl.console import log_to_console
from deepspeed_rl.data.locate import Data
from deepspeed_rl.data.order import RowOrder
from deepspeed_rl.distributed.heartbeat import Heartbeat, start_heartbeat
from deepspeed_rl.kernels import fallbacks
from deepspeed_rl.machine.default_device import default_to_cpu
from deepspeed_rl.model.io.loading import ReferenceWeights
from deepspeed_rl.plugins import record_loaded_code
from deepspeed_rl.trainer.algorithm import Algorithm, AlgorithmFactory
from deepspeed_rl.trainer.callbacks import Callback, Callbacks
from deepspeed_rl.trainer.evaluation import evaluate_checkpoint, load_reference
from deepspeed_rl.trainer.loop import train
from deepspeed_rl.trainer.setup.job import prepare_job
from deepspeed_rl.trainer.setup.run_identity import RunIdentity
from deepspeed_rl.trainer.setup.summary import describe_dry_run
from deepspeed_rl.workflows.sources import UserObjects
from deepspeed_rl.workflows.sources.context import Conventions
from deepspeed_rl.workflows.workflow import UserValue, WorkflowLike

if TYPE_CHECKING:
    from peft import LoraConfig
    from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

    from deepspeed_rl.curriculum.sampler import Sampler
    from deepspeed_rl.data.supervised.batches import ScoreReplies

logger = logging.getLogger(__name__)


class Trainer:
    """Trains, evaluates or exports a model.

    The constructor checks the config and the data. Only the methods load weights. Each keyword
    argument replaces what the config names.

    Args:
        config: A DeepSpeed config with an "rl" block, as a path or a dict.
        model: A folder, a name on the Hub, or a loaded model, which is then trained in place.
        tokenizer: A tokenizer, or a processor if the prompts have images.
        data: The rows to train on.
        eval_data: The held-out rows, or several sets of them by name.
        reward: A function or a built-in's name, or a list of those, as in `rl.reward`.
        workflow: Rolls out one episode of a task. The default is a single turn.
        env: Makes the environment that the policy acts in.
        tools: Functions that the model may call.
        callbacks: Objects with some of the methods of `Callback`.
        sampler: A `Sampler` or its class, which chooses the training rows.
        lora: peft's config for an adapter, which is trained instead of the model.
        reference: A loaded model that DPO and `kl_coef` compare with. It is not trained.
        reference_weights: For a loaded model that has been trained already, the earlier values of
            its trainable parameters, which the reference then has. "base" turns its adapter off.
        teacher: A loaded model that replaces the one that `rl.algorithm.teacher` names.
        undecayed: The names of the weights that weight decay spares, instead of norms and biases.
        row_order: Maps an epoch to the indices of its rows, in order. A stream keeps its own order.
        conventions: Another trainer's way to read rows, call tools and call rewards.
        algorithm: Makes a subclass of `Algorithm`, for another trainer's arithmetic.
    """

    def __init__(
        self,
        config: str | os.PathLike[str] | Mapping[str, Any] | Config,
        *,
        model: "str | os.PathLike[str] | PreTrainedModel | None" = None,
        tokenizer: "PreTrainedTokenizerBase | ProcessorMixin | None" = None,
        data: Data | None = None,
        eval_data: Data | Mapping[str, Data] | None = None,
        reward: UserValue = None,
        workflow: WorkflowLike | None = None,
        env: UserValue = None,
        tools: Sequence[Callable[..., UserValue]] | None = None,
        callbacks: Sequence[Callback] = (),
        sampler: "Sampler | type[Sampler] | None" = None,
        lora: "LoraConfig | None" = None,
        reference: "PreTrainedModel | None" = None,
        reference_weights: ReferenceWeights | None = None,
        teacher: "PreTrainedModel | None" = None,
        undecayed: Collection[str] | None = None,
        row_order: RowOrder | None = None,
        conventions: Conventions | None = None,
        algorithm: AlgorithmFactory = Algorithm,
    ) -> None:
        if not isinstance(config, Config):
            config = read_config(config)
        if lora is not None:
            from deepspeed_rl.model.io.lora_options import convert_lora_config

            # peft's config has no word on merging, so that key stays.
            merge = bool(config.rl.lora and config.rl.lora.merge)
            rl = replace(config.rl, lora=LoraSettings(**convert_lora_config(lora), merge=merge))
            config = replace(config, rl=rl)
        objects = UserObjects(
            data, eval_data, reward, workflow, env, tools, row_order, conventions, sampler
        )
        with record_loaded_code() as loaded_code:
            self._job = prepare_job(
                config, model, tokenizer, objects, make_algorithm=algorithm, teacher=teacher
            )
        if undecayed is not None:
            model_source = self._job.model_source._replace(undecayed=undecayed)
            self._job = replace(self._job, model_source=model_source)
        if reference is not None:
            from deepspeed_rl.trainer.setup.given_reference import set_reference

            self._job = set_reference(self._job, reference)
        if reference_weights is not None:
            from deepspeed_rl.trainer.setup.reference_weights import set_reference_weights

            self._job = set_reference_weights(self._job, reference_weights)
        self._callbacks = Callbacks(callbacks)
        self._identity = RunIdentity(self._job, objects, loaded_code, self._callbacks)

    def describe(self) -> str:
        """Returns the data as model and reward will see it, the memory plan and a step's time."""
        return describe_dry_run(self._job)

    def train(self) -> list[dict[str, float]]:
        """Runs the steps that are left, and writes the model to `final/`. All ranks call it.

        After Ctrl-C or SIGTERM it saves a checkpoint, and raises KeyboardInterrupt or SystemExit.

        Returns:
            The rows of metrics.jsonl.
        """
        with self._open_run() as (heartbeat, stack):
            history = train(self._job, self._identity, self._callbacks, heartbeat, stack)
        if not heartbeat.has_stopped:
            return history
        if heartbeat.signal == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + heartbeat.signal)

    def evaluate(self, checkpoint: int | str | None = None) -> dict[str, float]:
        """Evaluates on the held-out data, and returns the metrics. All ranks call it.

        Args:
            checkpoint: A step, "last", "best", or 0 for the model as it was given. The default is
                the last, if the run's folder has a checkpoint of this model.
        """
        with self._open_run() as (heartbeat, stack):
            return evaluate_checkpoint(self._job, checkpoint, self._callbacks, heartbeat, stack)

    @contextmanager
    def open_reference(self) -> Iterator["ScoreReplies"]:
        """Loads only DPO's reference, to score given batches before training. All ranks call it."""
        with self._open_run() as (_, stack):
            yield load_reference(self._job, stack)

    def export(self, checkpoint: int | str = "last") -> Path:
        """Writes a checkpoint's model for `from_pretrained`. Only one process calls it.

        Args:
            checkpoint: A step, "last" or "best".

        Returns:
            The model's folder.
        """
        job = self._job
        chosen = job.checkpoints.choose(checkpoint, job.folder.read_history())
        target = job.folder.path / "exports" / chosen.path.name
        loaded = job.load_trained_model(chosen)
        write_model(job.config.rl, job.model_source, [loaded.outer_model], target)
        with log_to_console():
            logger.info("The model of step %d is in %s", chosen.step, target)
        return target

    @contextmanager
    def _open_run(self) -> Iterator[tuple[Heartbeat, ExitStack]]:
        """Connects the ranks. The stack closes whatever the run starts."""
        rl = self._job.config.rl
        with (
            log_to_console(),
            default_to_cpu(),
            start_heartbeat(self._job.model_source.device, rl.rank_timeout) as heartbeat,
            ExitStack() as stack,
        ):
            stack.enter_context(fallbacks.record_self_tests(rl.fast_paths))
            yield heartbeat, stack
