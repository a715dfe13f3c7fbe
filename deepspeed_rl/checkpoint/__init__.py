"""Saving, resuming, converting and exporting."""
