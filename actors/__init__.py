"""The four actors, thin shells over `programs` and `cluster`, and the two ways to run them."""
