"""Models on disk: finding, building and restoring one, saving it, and exporting it."""
