"""Turns the timeline's events into a run's results."""
