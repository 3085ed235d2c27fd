"""From captions, photographs and feature files to the two databases."""
