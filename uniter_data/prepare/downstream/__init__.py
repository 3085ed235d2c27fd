"""Readers of the published formats of UNITER's six downstream tasks."""
