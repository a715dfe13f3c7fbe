"""Chooses the training rows by their results: `rl.curriculum`, and users' own samplers."""
