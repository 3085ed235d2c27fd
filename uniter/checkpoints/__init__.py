"""Finding, reading and writing models on disk."""
