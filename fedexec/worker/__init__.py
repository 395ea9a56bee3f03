"""The site's end: the gRPC service and its rules."""
