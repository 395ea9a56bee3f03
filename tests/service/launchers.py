"""Ways for the launcher to start `fedexec`. Importing this must run no TensorFlow op."""

import os

import tensorflow as tf

from fedexec.cli.main import main


def with_variables(argv, variables, folder="."):
    os.chdir(folder)
    os.environ.update(variables)
    return main(argv)


def printing_placements(argv):
    tf.debugging.set_log_device_placement(True)
    return main(argv)
