"""Text generation: continuous batching over a KV cache."""
