"""Finds a request's model, gives it a worker and memory, and sends the request there.

Start with `router.py`, which puts the parts together, and then `residency/residency.py`. Its terms:

- A *resident* is a model that has a worker. It *holds* weights once it has been *granted* room.
- A request has a *lease* on a resident, which keeps it from being evicted or unloaded.
- A *draining* resident takes no new leases, and stops when its last one ends.
- A resident that *gives way* makes its new requests wait, so that another model can evict it.
"""
