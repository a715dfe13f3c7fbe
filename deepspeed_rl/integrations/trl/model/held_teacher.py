"""Checks the `teacher_model` of `DistillationTrainer`, and loads it if a run cannot by its name."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedModel

from deepspeed_rl.errors import InputError, warn_once
from deepspeed_rl.integrations.trl.model.loading import (
    ModelLoader,
    ProcessingClass,
    get_tokenizer,
    is_adapter_folder,
)
from deepspeed_rl.integrations.trl.online.distillation_config import DistillationConfig
from deepspeed_rl.model.inference_model import find_language_model
from deepspeed_rl.model.limits import get_context_length


class HeldTeacher:
    """A teacher that stays a name is loaded by each run, and sharded as it loads under ZeRO-3.

    Attributes:
        name: The value of `rl.algorithm.teacher`.
        loaded: The model that replaces that name in a run, if any.
        context: The most tokens that the teacher takes.
    """

    def __init__(
        self,
        given: object,
        args: DistillationConfig,
        student_config: PreTrainedConfig,
        processing_class: ProcessingClass,
    ) -> None:
        self.loaded: PreTrainedModel | None = None
        if isinstance(given, str | os.PathLike):
            if is_adapter_folder(Path(given)):
                raise InputError(
                    f"teacher_model {os.fspath(given)!r} is an adapter. Load it with "
                    "PeftModel.from_pretrained, and pass that."
                )
            options: dict[str, Any] = {"revision": args.teacher_model_revision}
            options |= cast(dict, args.teacher_model_init_kwargs or {})
            # Unlike for the student, TRL has no default that would override the old name.
            options["dtype"] = options.get("dtype") or options.get("torch_dtype")
            self._loader = ModelLoader(os.fspath(given), args, init_kwargs=options)
            config = self._loader.load_config()
        elif isinstance(given, nn.Module):
            if args.teacher_model_init_kwargs is not None:
                raise InputError(
                    "teacher_model_init_kwargs has no effect on a loaded teacher_model. Remove it."
                )
            self.loaded = cast(PreTrainedModel, given)
            config = find_language_model(given).config
            self._loader = ModelLoader(config.name_or_path, args, init_kwargs={})
        elif isinstance(given, Mapping):
            raise InputError(
                "teacher_model is a dict, and a run here has one teacher. Pass one name or model."
            )
        else:
            raise InputError(
                f"teacher_model must be a model or its name; got {given!r:.80}. As in TRL, the "
                "trainer does not read the config's teacher_model_name_or_path."
            )
        name = self._loader.name
        # A folder may have the name of one of that setting's own values.
        self.name = os.path.abspath(name) if os.path.isdir(name) else name or "teacher_model"

        _check_vocab_size(name, config, student_config)
        self._saved_dtype = config.dtype
        has_all_tokens = self._compare_tokens(get_tokenizer(processing_class).get_vocab())
        # The trainer moves or overwrites the files there.
        is_in_output_dir = Path(name).resolve().is_relative_to(Path(str(args.output_dir)).resolve())
        if self._loader.options or not has_all_tokens or (os.path.isdir(name) and is_in_output_dir):
            # The arguments of `from_pretrained` may have changed the config.
            config = find_language_model(self.get()).config
        self.context = get_context_length(config)

    def get(self) -> PreTrainedModel:
        if self.loaded is None:
            self.loaded = self._loader.load()
        return self.loaded

    def announce_precision(self, dtype: torch.dtype) -> None:
        """`dtype` is the run's. Under mixed precision, TRL casts a teacher in fp32 too."""
        own = self._loader.dtype or self._saved_dtype
        if self.loaded is not None:
            own = find_language_model(self.loaded).dtype
        if own in (torch.bfloat16, torch.float16) and own != dtype:
            warn_once(
                f"The teacher runs in the student's precision, {dtype}, which bf16 and fp16 "
                f"choose. TRL would keep its weights in {own}."
            )

    def _compare_tokens(self, student_ids: dict[str, int]) -> bool:
        """Returns True if the teacher's tokenizer has them all. A script may have added some."""
        name = self._loader.name
        teacher_ids = self._read_token_ids()
        taken_ids = set(teacher_ids.values())
        for token, token_id in sorted(student_ids.items()):
            is_new = token not in teacher_ids and token_id not in taken_ids
            if not is_new and teacher_ids.get(token) != token_id:
                raise InputError(
                    f"teacher_model {name!r} has another vocabulary than the student: its id "
                    f"{token_id} is not {token!r}. Choose a model with the same tokenizer."
                )
        return student_ids.keys() <= teacher_ids.keys()

    def _read_token_ids(self) -> dict[str, int]:
        """Returns {} for a teacher without a tokenizer, of which the run warns."""
        loader = self._loader
        if not loader.name:
            return {}
        try:
            tokenizer = AutoTokenizer.from_pretrained(
                loader.name, trust_remote_code=loader.trusts_code, **loader.location
            )
        except (OSError, ValueError, TypeError):
            return {}
        # If the files are missing, transformers makes a tokenizer that has only the special tokens.
        return tokenizer.get_vocab() if len(tokenizer) > len(tokenizer.added_tokens_decoder) else {}


def _check_vocab_size(
    name: str, config: PreTrainedConfig, student_config: PreTrainedConfig
) -> None:
    size = config.get_text_config().vocab_size
    student_size = student_config.get_text_config().vocab_size
    if size != student_size:
        raise InputError(
            f"teacher_model {name!r} has another vocabulary than the student: its vocab_size is "
            f"{size}, and not {student_size}. Choose a model with the same vocab_size."
        )
