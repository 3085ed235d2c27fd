"""What pretraining on SigLIP's features gives later tasks."""
