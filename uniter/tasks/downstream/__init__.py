"""The tasks that are fine-tuned, and predict."""
