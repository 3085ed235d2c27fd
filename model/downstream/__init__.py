"""The heads, losses and model classes of UNITER's six downstream tasks."""
