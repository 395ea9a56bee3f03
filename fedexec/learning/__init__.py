"""Federated training and evaluation of Keras models."""

from fedexec.learning.evaluation import build_evaluation
from fedexec.learning.fed_avg import build_fed_avg
from fedexec.learning.history import History
from fedexec.learning.loop import train
from fedexec.learning.models import to_keras

__all__ = ["History", "build_evaluation", "build_fed_avg", "to_keras", "train"]
