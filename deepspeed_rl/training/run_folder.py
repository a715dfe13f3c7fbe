"""What a run writes to `output_dir`."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..errors import InputError


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser()
        self.final = self.path / "final"
        self._metrics, self._samples = self.path / "metrics.jsonl", self.path / "samples.jsonl"

    def start(self, config: dict[str, Any]) -> None:
        """Refuses a folder that holds a model or trained steps. A run that failed before its first is replaced."""
        try:
            if self.final.exists() or self._has_trained():
                raise InputError(
                    f"{self.path} already holds a run, and this version cannot resume it. "
                    "Choose another folder with --set rl.output_dir=..., or delete that one."
                )
            if (self.path / "config.json").exists() and not self._metrics.exists():
                raise InputError(f"{self.path} has a config.json that is not a run's. Choose another rl.output_dir.")
            self.path.mkdir(parents=True, exist_ok=True)
            for log in self._metrics, self._samples:
                log.write_text("")
            (self.path / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}. Choose another rl.output_dir.") from None

    def log(self, metrics: dict[str, Any], samples: Iterable[dict[str, Any]] = ()) -> None:
        _append(self._samples, samples)
        _append(self._metrics, [{key: value if math.isfinite(value) else None for key, value in metrics.items()}])

    def _has_trained(self) -> bool:
        lines = self._metrics.read_bytes().splitlines() if self._metrics.exists() else []
        return any(not line.startswith(b'{"step": 0,') for line in lines)


def _append(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with path.open("a") as file:
        file.writelines(json.dumps(row, default=str) + "\n" for row in rows)
