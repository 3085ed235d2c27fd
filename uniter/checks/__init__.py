"""`check` and `doctor`: looking over data and machines before a run."""
