"""Downloading a model from the Hugging Face Hub."""
