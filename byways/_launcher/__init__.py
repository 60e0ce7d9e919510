"""Starts Ray, the fleet and the script, and ends them all."""
