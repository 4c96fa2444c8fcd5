"""HTTP and gRPC. A dialect only translates its bodies to a Request, and Events to its replies."""
