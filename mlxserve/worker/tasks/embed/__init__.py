"""Embeddings and reranking: one forward pass over each input, in batches of similar length."""
