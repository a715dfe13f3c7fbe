"""Workflows in Ray actors."""
