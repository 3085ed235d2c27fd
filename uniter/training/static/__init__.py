"""Training each task at one fixed shape, so that a GPU can replay its update as a graph."""
