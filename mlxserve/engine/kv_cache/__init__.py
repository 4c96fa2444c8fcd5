"""Storage for attention and recurrent state: in a batch, in the prefix cache and on disk."""
