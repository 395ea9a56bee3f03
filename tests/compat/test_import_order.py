"""Programs import TensorFlow, Keras, TFF and fedexec in any order. Each needs a new process."""

import os
import subprocess
import sys
import sysconfig

import pytest

# What TFF's builders need, by each way in which programs reach it.
KERAS_2 = """
import tensorflow as tf, tensorflow_federated as tff, tf_keras, keras
from tensorflow.keras import layers
assert tf.keras.Model is tf_keras.Model and layers.Dense is tf_keras.layers.Dense
assert keras.__version__.startswith("3")
model = tf.keras.Sequential([layers.Dense(1, input_shape=[1])])
spec = (tf.TensorSpec([None, 1]),) * 2
tff.learning.models.from_keras_model(model, tf.keras.losses.MeanSquaredError(), spec)
"""


def python(code, *flags):
    clean = {name: value for name, value in os.environ.items() if name != "TF_USE_LEGACY_KERAS"}
    command = [sys.executable, *flags, "-c", code]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=170, env=clean)
    assert ran.returncode == 0, ran.stderr
    return ran


def test_a_program_that_imports_neither_pays_nothing():
    code = "import os, sys, json; print('TF_USE_LEGACY_KERAS' in os.environ, *sys.modules)"
    is_set, *modules = python(code).stdout.split()
    assert is_set == "False"
    assert not [name for name in modules if name.startswith(("fedexec", "tensorflow"))]


@pytest.mark.slow
@pytest.mark.parametrize("first", ["tensorflow, fedexec", "keras, tensorflow_federated"])
def test_tf_keras_is_keras_2(first):
    assert "Keras 3" not in python(f"import {first}\n{KERAS_2}").stderr


@pytest.mark.slow
def test_tff_is_found_by_a_python_that_has_not_read_the_pth_file():
    python(f"import sys; sys.path.append({sysconfig.get_path('purelib')!r})\n"
           f"import tensorflow_federated\n{KERAS_2}", "-S")  # fmt: skip


@pytest.mark.slow
def test_when_it_is_too_late_the_fix_is_named():
    ran = python("from tensorflow.keras import layers; import fedexec; fedexec.learning")
    assert "already Keras 3" in ran.stderr and "TF_USE_LEGACY_KERAS=1" in ran.stderr
