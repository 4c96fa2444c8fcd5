"""From a request's sources to scaled pixels and samples, off the event loop and within a budget."""
