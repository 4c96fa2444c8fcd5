"""Plain data shared by the front and the workers. It imports no heavy library."""
