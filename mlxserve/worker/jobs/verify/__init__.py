"""`mlxserve verify`: compares the engine with the model library's own generation loop."""
