"""Devices, precision, and feeding them with batches."""
