"""Trains until it is killed. Its arguments are a checkpoint folder and the workers' addresses."""

import sys

import fedexec
from tests.learning import study

if __name__ == "__main__":
    folder, *addresses = sys.argv[1:]
    fedexec.connect(addresses, timeout=120)
    fedexec.learning.train(
        study.build_with_everything_that_is_random_or_kept(),
        study.CLIENTS,
        rounds=10**6,
        clients_per_round=3,
        checkpoint_dir=folder,
        seed=1,
        evaluate=lambda weights: print(weights.round, flush=True),
    )
