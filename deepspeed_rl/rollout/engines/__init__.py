"""The implementations of `RolloutEngine`."""
