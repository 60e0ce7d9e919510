"""The hardware: configuration, chips, topology and the network. No Ray, no JAX."""
