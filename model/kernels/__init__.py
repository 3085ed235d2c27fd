"""The only part of the network that knows the device.

Each operation has one entry point, and a plain PyTorch form that the tests hold it against.
"""
