"""A cohort's rows as examples to learn from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fedexec._tff import tf, tff
from fedexec.coordinator import late_constants
from fedexec.data.request import Share
from fedexec.errors import ArgumentError, PolicyError, facts
from fedexec.graphs.site_calls import site_call
from fedexec.site_stats.expressions import columns_in, value_of
from fedexec.site_stats.request import FEATURES_SERVICE, Factor
from fedexec.site_stats.service import standardised
from fedexec.stats import parsing
from fedexec.stats.frames import columns_of
from fedexec.stats.notes import label
from fedexec.stats.query import Query
from fedexec.validation import Model, Whole


class _Sides(Model):
    holdout: Share
    seed: Whole


class Features:
    """What `Cohort.features` returns.

    While a site has not approved the cohort, the means and scales are not known. Programs can be
    built and proposed all the same, and the first call that needs them asks the sites again.

    Attributes:
        train: A `data=` for `fedexec.learning`, whose examples are `(x, y)`.
        test: The same for the people who are held out.
        names: What each number of `x` is.
    """

    def __init__(self, query: Query, x: Any, y: Any, holdout: Any, seed: Any) -> None:
        if isinstance(x, str) or not isinstance(x, (Sequence, pd.Index)) or not len(x):
            raise ArgumentError(f'x must list columns, as in ["age", "sex"], but is {x!r}.')
        sides = _Sides(holdout=holdout, seed=seed)
        target = parsing.parse(y, query.kinds, "y")
        self.names: list[str] = []
        self._values, scaled, factors = [], [], []
        for text in x:
            tree, kind = parsing.parse(text, query.kinds, "x")
            if tree == target.tree:
                raise ArgumentError(f"x has {label(text)}, which is y. Leave it out of x.")
            factors.append(Factor(value=tree, category=isinstance(kind, list)))
            if isinstance(kind, list):
                self.names += [label(f"{text}={level}") for level in kind]
                self._values += [["==", tree, position] for position in range(len(kind))]
            else:
                scaled.append(len(self.names))
                self.names.append(label(text))
                self._values.append(tree)
        self._kinds = {name: query.kinds[name] for name in columns_in(self._values)}
        self._query = query.about(outcome=target.tree, factors=factors, **dict(sides))
        if self._query.request("sums").tells_clients:
            raise ArgumentError("A cohort for features cannot name client. List fewer clients.")
        self._scaled, self._known = scaled, np.empty(0)
        try:
            scaling = self._scaling()
        except PolicyError as error:
            if facts(error).rule not in ("approved", "statistics"):
                raise
            scaling = late_constants.placeholder(2 * len(self.names), self._scaling)
        self.train, self.test = (
            self._side(target, scaling, held_out) for held_out in (False, True)
        )

    @property
    def scaling(self) -> pd.DataFrame:
        """For each of `names`, the `mean` that is taken off, and the `scale` that then divides."""
        mean, scale = np.split(self._scaling(), 2)
        return pd.DataFrame({"mean": mean, "scale": scale}, self.names)

    def _scaling(self) -> np.ndarray:
        """Each input's centre, and then each one's scale. Once they are known, they stay."""
        if not len(self._known):
            self._known = self._query.answer(self._measured)
        return self._known

    def _measured(self, query: Query) -> np.ndarray:
        scaled = self._scaled
        sums = query.sums(means := query.means())
        count, mean, squares = (each[0, scaled] for each in (sums.rows, *sums.moments(means)))
        if not count.all():
            raise ArgumentError(f"No training row has {self.names[scaled[count.argmin()]]}.")
        deviation = np.sqrt(squares / query.header.used)  # Of the column once it is filled in.
        centres, scales = np.zeros(len(self.names)), np.ones(len(self.names))
        centres[scaled] = mean
        scales[scaled] = np.where(deviation > 1e-14 * np.abs(mean), deviation, 1)
        return np.concatenate([centres, scales])

    def _side(self, target: parsing.Value, scaling: np.ndarray, held_out: bool) -> tff.Computation:
        request = self._query.request("sums", held_out=held_out)
        inputs = [request.to_json(), scaling]

        @tff.tensorflow.computation(np.str_)
        def examples(client_id: tf.Tensor) -> tf.data.Dataset:
            x, y = site_call(FEATURES_SERVICE, [*inputs, client_id], [tf.float32, tf.float32])
            x, y = tf.ensure_shape(x, [None, len(self.names)]), tf.ensure_shape(y, [None])
            y = tf.cast(y, tf.int32) if isinstance(target.kind, list) else y
            return tf.data.Dataset.from_tensor_slices((x, y))

        return examples

    def transform(self, frame: pd.DataFrame) -> np.ndarray:
        """The `x` of each row of a data frame, which has the study's names, units and levels."""
        columns = columns_of(frame, self._kinds, "transform")
        values = np.array([value_of(tree, columns, len(frame)) for tree in self._values])
        return standardised(values, *np.split(self._scaling(), 2))

    def __repr__(self) -> str:
        return f"<Features: {', '.join(self.names)}>"
