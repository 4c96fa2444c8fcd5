"""Turns a request into prompt tokens. It runs on the input thread, and needs no weights."""
