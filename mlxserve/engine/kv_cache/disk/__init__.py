"""The prefix cache's second tier, on disk, which outlives the worker."""
