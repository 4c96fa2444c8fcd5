"""From logits to tokens: logits processors, grammar masks and the sampler."""
