"""The packet level, compiled with Numba. `run.simulate` is its entry point."""
