"""Pretraining: data streams, updates, logs and the run folder."""
