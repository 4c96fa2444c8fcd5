"""Fetches and decodes a request's media, off the event loop and within a memory budget."""
