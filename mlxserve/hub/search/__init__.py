"""Finds MLX models on the Hub: by words, or as conversions of a model that is named another way."""
