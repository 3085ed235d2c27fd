"""The training config, and the files it is read from."""
