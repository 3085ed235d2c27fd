"""From examples to batches: plans, gather indices, packing and padding."""
