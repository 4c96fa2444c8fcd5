"""Speculative decoding: proposers of draft tokens, and the choice of how many to verify."""
