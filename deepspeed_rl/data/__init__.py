"""From files and lists of rows to tasks."""

from .tasks import DataSettings, load_tasks, task_order

__all__ = ["DataSettings", "load_tasks", "task_order"]
