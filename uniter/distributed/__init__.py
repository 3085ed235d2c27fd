"""Engines, which run a job on one process or many, and the exchange of gradients."""
