"""Starts Ray, the fleet, the proxy and the script, and ends them all."""
