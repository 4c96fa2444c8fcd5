"""The front's side of `mlxserve tune`: what to measure, and what to keep. Start at `search.py`."""
