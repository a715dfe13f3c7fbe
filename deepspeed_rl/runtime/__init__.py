"""Ranks, signals, threads, child processes and their memory."""
