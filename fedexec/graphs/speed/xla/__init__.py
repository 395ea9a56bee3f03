"""Has XLA compile the training steps that gain from it."""
