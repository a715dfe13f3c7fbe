"""Everything that generates is a workflow, and returns experiences."""
