"""One transformer in plain JAX. It trains at small size, and is lowered abstractly at large.

`byways.transformer` publishes a few of its names, which must keep working.
"""
