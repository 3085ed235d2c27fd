"""What training and evaluation need to run a model: device, loader, limits and the loop."""
