"""One model over several machines.

Rank 0 is an ordinary worker, and the only one with a scheduler, a sampler or a clock. It tells the
others each thing that it does to a cache, and they do the same to theirs. Tensors travel only
through MLX's own collectives. Orders go down each follower's standard input, where waiting is free.
"""
