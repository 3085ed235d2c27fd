"""Running a model over data: the device, the loader, the limits, and the gradient-free loop."""
