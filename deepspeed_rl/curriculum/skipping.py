"""The sampler of `rl.curriculum`, after GRESO (arXiv:2506.02177)."""

from collections.abc import Mapping, Sequence

from deepspeed_rl.config.settings import CurriculumSettings
from deepspeed_rl.curriculum.sampler import Candidate, GroupResult

# A row's record is one byte. This bit is set if all samples of its last group have passed, and
# the lower bits count its latest groups in a row without signal.
_EASY = 0x80
_MAX_STREAK = 0x7F
_NUM_SEEDS = 2**63


class Curriculum:
    """Skips a row with a chance that grows with its number of groups in a row without signal."""

    def __init__(self, settings: CurriculumSettings) -> None:
        self._settings = settings
        self._records: dict[str, bytearray] = {}

    def choose(self, candidate: Candidate) -> int | None:
        chance = self.compute_skip_chance(candidate.source, candidate.index)
        return None if candidate.seed < chance * _NUM_SEEDS else candidate.index

    def compute_skip_chance(self, source: str, index: int) -> float:
        records = self._records.get(source, b"")
        record = records[index] if index < len(records) else 0
        settings = self._settings
        first_chance = settings.skip_easy if record & _EASY else settings.skip_hard
        streak = record & _MAX_STREAK
        return min(settings.max_skip, 1 - (1 - first_chance) ** streak)

    def update(self, results: Sequence[GroupResult]) -> None:
        for result in results:
            if not result.ok:
                continue
            records = self._records.setdefault(result.source, bytearray())
            records += bytes(max(0, result.index + 1 - len(records)))
            if result.has_signal:
                records[result.index] = 0
                continue
            streak = min(_MAX_STREAK, (records[result.index] & _MAX_STREAK) + 1)
            is_easy = bool(result.passed) and all(result.passed)
            records[result.index] = streak | _EASY if is_easy else streak

    def state_dict(self) -> dict[str, bytes]:
        return {source: bytes(records) for source, records in self._records.items()}

    def load_state_dict(self, state: Mapping[str, bytes]) -> None:
        self._records = {source: bytearray(records) for source, records in state.items()}
