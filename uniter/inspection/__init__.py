"""Looking over data and machines before a run."""
