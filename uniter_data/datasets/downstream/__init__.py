"""Labelled examples, for fine-tuning and predicting."""
