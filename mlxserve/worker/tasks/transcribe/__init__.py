"""Speech to text: the commit queue, and the windowed and streaming decoders behind it."""
