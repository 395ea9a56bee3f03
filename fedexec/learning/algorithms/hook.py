"""How an algorithm adds to a round of federated averaging.

A round calls each of its hooks in this order:

    server   begin             draws what this attempt needs, such as a version of client state
    client   load              reads what the client keeps, and sets its training up
             start_steps, change_gradients in each step, end_steps
             save              writes what the client keeps, and says what else it sends
    both     add_up            sums what was sent
    server   update            takes in the sum of what was sent

The methods are traced into TensorFlow graphs. `server` is the hook's own field of the server's
state, which goes to every client and into every checkpoint. Weights are flat lists, the trainable
ones first, and positions are those in such a list. At a client, its optimizer's state follows them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from fedexec._tff import tf, tff
from fedexec.learning.algorithms.clients import Client, ClientFormat


class FedAvgState(NamedTuple):
    """The server's state. `round` counts finished rounds; `run` is empty unless a hook takes it."""

    global_model_weights: Any
    round: Any
    run: Any
    optimizer: Any
    aggregator: Any


class Loaded(NamedTuple):
    """The `weights` to train, the tensors `given` to the steps, and a `note` for `save`."""

    weights: list[tf.Tensor]
    given: tuple[tf.Tensor, ...] = ()
    note: Any = None


class Outcome(NamedTuple):
    """A client's training, as `save` sees it.

    Attributes:
        gathered: What the hook's `end_steps` returned.
        finite: Whether the update, the kept weights and all that was gathered are finite.
        counts: Whether the client weighs anything in this round.
    """

    weights: list[tf.Tensor]
    gathered: Any
    finite: tf.Tensor
    counts: tf.Tensor


class Hook:
    """Changes nothing. An algorithm overrides the parts that it needs.

    Attributes:
        field: The name of its part of the server's state.
        state_class: A named tuple that begins with the fields of `FedAvgState`, and has `field`.
        kept_weights: The positions of weights that stay at the client, and are not averaged.
        given_specs: The specs of `Loaded.given`.
        sends: Whether `save` returns a value to be summed, and so whether `update` is called.
        weighs_equally: Whether a client weighs 1 by default, and not its number of examples.
        keeps: What each client saves in each round, in words, if its loss is to be noticed. The
            state's last fields then include `field` with the suffix `attendance.REGISTER`.
        kept_name: The name of that client state.
        once_a_round: If a client may be listed only once in a round: under what, and why.
    """

    field: str
    state_class: Any = FedAvgState
    kept_weights: Sequence[int] = ()
    given_specs: tuple[tf.TensorSpec, ...] = ()
    sends = False
    weighs_equally = False
    keeps = ""
    kept_name = ""
    once_a_round = ""

    def initial(self) -> Any:
        """Returns the first `server`."""
        return ()

    def begin(self, server: Any, finished_rounds: tf.Tensor) -> Any:
        """Returns `server` for this attempt at a round. A call that is run again begins anew."""
        return server

    def load(self, server: Any, client: Client, weights: list[tf.Tensor]) -> Loaded:
        return Loaded(weights)

    def start_steps(self, given: Sequence[tf.Tensor]) -> Any:
        """Returns what the hook carries from step to step."""
        return ()

    def change_gradients(
        self,
        gradients: list[Any],
        variables: Sequence[tf.Variable],
        given: Sequence[tf.Tensor],
        carried: Any,
    ) -> tuple[list[Any], Any]:
        """Returns `(gradients, carried)`. A gradient may be None, or `tf.IndexedSlices`."""
        return gradients, carried

    def end_steps(self, carried: Any) -> Any:
        return ()

    def save(
        self, server: Any, client: Client, loaded: Loaded, outcome: Outcome
    ) -> tuple[Any, list[tf.Tensor]]:
        """Returns what the client sends, and the writes that its answer must wait for."""
        return (), []

    def add_up(self, sent: tff.Value) -> tff.Value:
        """Unlike the others, this is traced into a federated computation."""
        return tff.federated_sum(sent)

    def update(self, server: Any, total: Any) -> Any:
        """Returns `server` after the round, from the sum of what the clients sent."""
        return server

    def give_weights(self, weights: Any, state: Any) -> Any:
        """For `get_model_weights`: may add to the weights what is needed to use them."""
        return weights

    def take_weights(self, weights: Any, state: Any) -> Any:
        """For `set_model_weights`: returns the state with what `give_weights` had added."""
        return state

    def version(self, server: Any) -> Any:
        """The version of what it `keeps`."""
        return server

    def check_round(self, server: Any) -> None:
        """In Python, after a round, if it `keeps` anything."""


# From the clients' format, and an update's spec for each shared trainable weight by its position.
HookFactory = Callable[[ClientFormat, Mapping[int, tf.TensorSpec]], Hook]
