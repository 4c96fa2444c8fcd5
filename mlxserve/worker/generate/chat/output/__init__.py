"""From sampled tokens to Events."""
