"""Checkpoints, and the adapters over the libraries that supply architectures."""
