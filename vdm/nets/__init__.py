"""Flax networks. They know nothing of schedules, losses or configs."""
