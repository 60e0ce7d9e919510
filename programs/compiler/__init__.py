"""Every call into private parts of JAX and jaxlib. Tested on jax 0.10 and 0.12.

Importing this package imports neither of them; its modules do.
"""
