"""The Ray actors: thin shells over the logic in `programs` and `cluster`."""
