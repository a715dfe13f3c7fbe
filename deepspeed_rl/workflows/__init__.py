"""Everything that generates is a workflow, and returns experiences."""

from .workflow import ModelHandle, SingleTurn, Workflow, run_workflows

__all__ = ["ModelHandle", "SingleTurn", "Workflow", "run_workflows"]
