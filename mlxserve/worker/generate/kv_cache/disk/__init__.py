"""The prefix cache's second tier, which outlives the worker."""
