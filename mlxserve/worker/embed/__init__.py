"""Embeddings and reranking: one pass over each input, in batches of like length."""
