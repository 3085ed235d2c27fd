"""The text and image databases, on disk."""
