"""Workers that open no port. They dial a hub, or a coordinator that listens, over WebSocket.

A worker keeps one connection open, on which it is rung. It answers each ring with a new one, a
line. Both ends splice that to their own gRPC, so TLS runs from end to end just as it does when the
coordinator dials, with the worker as its server.
"""
