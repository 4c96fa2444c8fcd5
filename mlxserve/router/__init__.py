"""The model catalog, the workers that hold models in memory, and the requests sent to them."""
