"""Model sizes and run recipes, shipped with the package."""
