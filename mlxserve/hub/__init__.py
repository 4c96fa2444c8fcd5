"""Checkpoints on disk and on the Hugging Face Hub: find, inspect, download and remove them."""
