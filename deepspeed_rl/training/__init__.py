"""One step, from its groups to new weights. Start with step.py."""
