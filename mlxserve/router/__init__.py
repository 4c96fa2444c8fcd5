"""Which models exist, which are in memory, and the processes that hold them."""
