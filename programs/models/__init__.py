"""One transformer in plain JAX. It trains at small size, and is lowered abstractly at large."""
