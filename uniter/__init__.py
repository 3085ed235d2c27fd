"""Pretraining and evaluation of UNITER-style models."""
