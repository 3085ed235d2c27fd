"""What a run records as it goes: its figures, metrics.jsonl, trackers and its report."""
