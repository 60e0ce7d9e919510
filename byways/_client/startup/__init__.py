"""The folder that a shell launcher's Pythons find first on PYTHONPATH."""
