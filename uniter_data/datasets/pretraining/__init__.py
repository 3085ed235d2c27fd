"""The datasets of the pretraining objectives."""
