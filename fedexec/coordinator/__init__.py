"""The researcher's end: connecting, routing clients and running calls."""
