"""Races fedexec against stock TFF, Flower and bare TensorFlow: `python -m benchmarks.compare`."""
