"""OpenEngine over gRPC. It needs the `grpc` extra, so it is imported only with --grpc-port."""

import os

# Workers are spawned and use no gRPC. Its fork handlers would only stall each spawn, and warn.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
