"""Datasets, each beside its collator."""
