"""LoRA adapters as a property of a row: any number share one copy of the weights, and one pass."""
