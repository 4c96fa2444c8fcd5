"""Which models are in memory, and how the memory limit is divided among them."""
