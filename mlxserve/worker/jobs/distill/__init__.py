"""The worker's side of `mlxserve train-drafter`: distils a head from a model's own answers."""
