"""Speed and memory, each as a ratio from interleaved repeats: `python -m benchmarks`."""
