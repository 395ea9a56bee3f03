"""Turns a Keras model of either version into functions for TFF."""
