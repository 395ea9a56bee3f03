"""The optional rewrites, in the order in which they run. Each states its own condition."""

from fedexec.graphs.speed.dataset_loops import rewrite_reductions, skip_dataset_tuning
from fedexec.graphs.speed.dead_initializers import drop_dead_initializers
from fedexec.graphs.speed.straight_line import straighten
from fedexec.graphs.speed.xla.steps import compile_steps

# Each edits a computation's `Draft`.
PASSES = (
    drop_dead_initializers,
    compile_steps,
    rewrite_reductions,
    skip_dataset_tuning,
    straighten,
)
