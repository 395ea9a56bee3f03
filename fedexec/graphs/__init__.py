"""Checks, rewrites and loads TensorFlow graphs."""
