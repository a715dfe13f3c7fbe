"""The "algorithm" section."""

from dataclasses import dataclass
from typing import Literal

from ..errors import InputError, suggest

NAMES = ("grpo",)


@dataclass
class AlgorithmSettings:
    name: str = "grpo"
    turn_credit: Literal["sum", "return_to_go"] = "sum"

    def check(self, samples: int, temperature: float, top_k: int) -> None:
        """Refuses settings under which every advantage would be zero."""
        if self.name not in NAMES:
            raise InputError(f"Unknown algorithm {self.name!r} in rl.algorithm.name. {suggest(self.name, NAMES)}")
        if samples < 2:
            raise InputError(
                f"{self.name} compares the samples of a prompt, so one sample teaches nothing. "
                "Set rl.sampling.n_samples_per_prompt to 2 or more."
            )
        if temperature <= 0 or top_k == 1:
            raise InputError(
                f"{self.name} compares the samples of a prompt, and greedy ones are all alike. "
                "Set rl.sampling.temperature above 0, and top_k to anything but 1."
            )
