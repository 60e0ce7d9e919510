"""A server for JAX's IFRT proxy protocol, which turns requests into program graphs."""
