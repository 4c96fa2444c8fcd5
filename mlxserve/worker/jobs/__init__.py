"""Commands that need a model's weights, each run in a process of its own."""
