"""The tasks that generate text."""
