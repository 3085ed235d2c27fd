"""A small offline run, from drawn scenes to an evaluation."""
