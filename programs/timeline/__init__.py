"""Simulated time: a discrete-event simulation of the fleet, driven by its clients."""
