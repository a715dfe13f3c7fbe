"""Replay buffers, policy versions, and the bound on staleness."""
