"""Adapters over mlx-audio's speech-to-text families."""
