"""On PYTHONPATH, this folder makes Python behave as if Triton were not installed."""

import sys

sys.modules["triton"] = None
