"""Other ways to run a model's code, with the same result. Start at `optimization.py`."""
