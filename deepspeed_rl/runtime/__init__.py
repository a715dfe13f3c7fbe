"""Ranks, signals, threads and child processes."""
