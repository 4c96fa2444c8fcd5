"""The models on disk: finding them, and resolving their names."""
