"""The error for a model config or weights file that cannot be used."""


class ModelError(ValueError):
    """The message names the file or the weight, and the fix."""
