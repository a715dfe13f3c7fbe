"""The floor: the least time that a device needs for a step."""
