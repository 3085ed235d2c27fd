"""Running on one process or many."""
