"""Gives a run a model of its own as the reference, in place of the policy as it starts."""

import dataclasses

from transformers import PreTrainedModel

from deepspeed_rl.errors import InputError
from deepspeed_rl.model.limits import ModelLimits
from deepspeed_rl.trainer.setup.job import Job
from deepspeed_rl.trainer.setup.job_checks import check_given_model


def set_reference(job: Job, reference: PreTrainedModel) -> Job:
    """Returns the job with this loaded model, or raises InputError if it cannot be used."""
    if not job.algorithm.settings.needs_reference:
        raise InputError('A reference has no effect without rl.algorithm.kl_coef or "dpo".')
    source = job.model_source
    model = check_given_model(reference, "reference", source.source, job.deepspeed)
    vocab_size = ModelLimits.from_config(model.config, None).vocab_size
    if vocab_size < min(source.limits.vocab_size, len(source.tokenizer)):
        raise InputError(
            f"The reference has only {vocab_size} ids, and the policy has "
            f"{source.limits.vocab_size}. After adding tokens, resize the embeddings of both."
        )
    return dataclasses.replace(job, model_source=source._replace(reference=reference))
