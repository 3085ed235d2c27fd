"""The export for transformers and the Hugging Face Hub, with the code that travels with it."""
