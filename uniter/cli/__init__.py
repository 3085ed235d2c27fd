"""The `uniter` command. Its modules import torch late, so that --help answers at once."""
