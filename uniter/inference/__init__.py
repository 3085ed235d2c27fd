"""Calling a trained model on sentences and images, from Python or from a table."""
