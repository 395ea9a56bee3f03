"""The protocol between a coordinator and a worker."""
