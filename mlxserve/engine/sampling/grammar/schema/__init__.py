"""Turns a client's JSON schema into one that llguidance enforces whole. Start at `fitting.py`."""
