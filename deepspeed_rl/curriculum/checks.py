"""Checks at the start that the curriculum or a user's sampler can work in the run."""

from collections.abc import Sequence

from deepspeed_rl.config.reading import Config
from deepspeed_rl.config.settings import Settings
from deepspeed_rl.curriculum.sampler import Sampler, load_sampler
from deepspeed_rl.errors import InputError
from deepspeed_rl.workflows.sources import Source


def prepare_sampler(config: Config, given: object, sources: Sequence[Source]) -> Sampler | None:
    """Returns the user's sampler, or None for the curriculum. One that is `given` comes first."""
    rl = config.rl
    if given is None:
        given = rl.sampler or None
    if rl.curriculum and given is not None:
        raise InputError("rl.curriculum and rl.sampler would both choose the rows. Remove one.")
    conflict = _find_conflict(rl, sources)
    if conflict:
        raise InputError(f"{'rl.curriculum' if rl.curriculum else 'rl.sampler'} {conflict}.")
    return None if given is None else load_sampler(given, config.folder)


def _find_conflict(rl: Settings, sources: Sequence[Source]) -> str | None:
    algorithm = rl.algorithm
    if algorithm.is_supervised:
        return f'has no effect in "{algorithm.name}", which trains on no samples. Remove it'
    if not any(source.table or source.lacks_data for source in sources):
        return "has no effect without training rows to choose from. Remove it"
    if any(source.stream and source.stream.is_generated for source in sources):
        return (
            "knows a row by its index, and an IterableDataset may yield other rows at each pass. "
            "Pass a Dataset or files, or set rl.data.stream to false"
        )
    if not rl.curriculum:
        return None
    if algorithm.advantage in ("teacher", "one"):
        return f'reads rewards, which the advantage "{algorithm.advantage}" ignores. Remove it'
    if rl.sampling.n_samples_per_prompt < 2:
        return "compares the samples of a prompt. Set rl.sampling.n_samples_per_prompt to 2 or more"
    return None
