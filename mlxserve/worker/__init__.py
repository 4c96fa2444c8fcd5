"""The process that holds one model. Everything that touches MLX is in here."""
