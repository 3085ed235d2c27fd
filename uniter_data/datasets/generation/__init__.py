"""The datasets of the tasks that generate text."""
