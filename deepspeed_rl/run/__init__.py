"""Puts the parts together, and runs them. No other folder sees the whole job."""
