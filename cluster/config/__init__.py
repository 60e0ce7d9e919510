"""The configuration, and the readers of the files and options that people write."""
