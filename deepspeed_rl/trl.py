"""TRL's names, for a script that changes only its import."""

from .integrations.trl_config import GRPOConfig
from .integrations.trl_trainer import GRPOTrainer

__all__ = ["GRPOConfig", "GRPOTrainer"]
