"""Distributed inference: one model sharded over several machines.

Rank 0 is an ordinary worker, and the only one with a scheduler, a sampler or a clock. It tells the
other ranks each call that it makes of its model runner and its caches, and they make the same.
Tensors travel only through MLX's collectives. The calls go down each follower's standard input,
where waiting costs nothing.
"""
