"""From a request's sources to scaled pixels, off the event loop and within a budget."""
