"""`byways net`: the network models on their own, with no JAX and no Ray."""
