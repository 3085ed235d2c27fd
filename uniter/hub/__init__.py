"""A model as a folder for transformers and the Hugging Face Hub."""
