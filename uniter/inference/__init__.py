"""Calling a trained model on sentences and images."""
