"""Samples a group of single replies to a tokenized prompt.

Most runs do only this, and the GPU waits while it runs. So it creates no workflow, model handle
or transcript for each sample.
"""

from dataclasses import replace

from deepspeed_rl.concurrency.threads import gather_futures
from deepspeed_rl.rollout.base import Completion
from deepspeed_rl.seeds import episode_seed, turn_seed
from deepspeed_rl.types import Experience, ExperienceId, Task
from deepspeed_rl.workflows.model import Model


def is_single_turn(task: Task, model: Model) -> bool:
    """Returns whether the task has no workflow, is tokenized, and leaves room for a full reply."""
    if task.workflow is not None or not task.prompt_ids:
        return False
    return len(task.prompt_ids) + model.sampling.max_new_tokens <= model.service.max_tokens


async def sample_group(task: Task, model: Model, run_ids: range) -> list[list[Experience]]:
    """Returns an episode for each of `run_ids`. Each is one experience, without a reward."""
    assert task.seed is not None
    prompt = task.tokenized_prompt
    requests = []
    for run_id in run_ids:
        # A workflow's first turn has the same seed, so both paths sample the same tokens.
        seed = turn_seed(episode_seed(task.seed, run_id), 1)
        sampling = replace(model.sampling, n_samples_per_prompt=1, seed=seed)
        requests.append(model.service.generate(prompt, sampling))
    completions = await gather_futures(requests)

    episodes = []
    for run_id, completion in zip(run_ids, completions, strict=True):
        experience_id = ExperienceId(task.batch_id, task.task_id, run_id)
        experience = completion_to_experience(completion, experience_id, turns=1.0, truncated=0.0)
        episodes.append([experience])
    return episodes


def completion_to_experience(
    completion: Completion, experience_id: ExperienceId, **metrics: float
) -> Experience:
    """Returns the experience of one prompt and its reply. The reply's tokens are the actions."""
    prompt_ids = completion.prompt_ids
    reply_ids = completion.generated_ids
    return Experience(
        tokens=prompt_ids + reply_ids,
        action_mask=[False] * len(prompt_ids) + [True] * len(reply_ids),
        logprobs=completion.logprobs,
        versions=completion.versions,
        finish_reason=completion.finish_reason or "interrupted",
        id=experience_id,
        metrics=metrics,
        info={"model_version": completion.first_version or 0, "use_count": 0},
        turn_lengths=[len(reply_ids)],
        temperature=completion.sampling.temperature,
        routes=bytes(completion.routed_experts),
        images=completion.images,
        sampling_masks=bytes(completion.sampling_masks),
    )
