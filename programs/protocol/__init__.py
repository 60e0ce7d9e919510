"""The IFRT proxy protocol, which JAX speaks to Cloud Pathways and here to the controller."""
