"""A fingerprint is the same for the same program, and differs for any other."""

import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from fedexec import ComputationError, PolicyError
from fedexec.language import syntax
from fedexec.policy import fingerprints
from tests.consent.described import stages
from tests.security import study
from tests.security.sites import IDS, client_total

KEPT = Path(__file__).parent / "kept"


def refused_fingerprint(site, computation, *arguments):
    site.rule(approved=[])
    with pytest.raises(PolicyError, match="rule approved"):
        computation(*arguments)
    return site.audited()[-1]["fingerprint"]


def test_another_process_builds_the_same_fingerprints(launcher, north, certs, tmp_path):
    north.rule(approved=[])
    arguments = (north.address, str(certs))
    other = launcher.start(
        "tests.security.study:print_fingerprints", *arguments, log=tmp_path / "log"
    )
    ours = study.fingerprints(*arguments)
    assert other.wait() == 0, other.output
    assert len(set(ours)) == 2
    assert " ".join(ours) in other.output


def program(step, aggregate=tff.federated_sum):
    @tff.tensorflow.computation(np.str_)
    def work(name):
        return step(client_total(name), tf.data.Dataset.range(3, output_type=tf.int32))

    return tff.federated_computation(lambda ids: aggregate(tff.federated_map(work, ids)), IDS)


def test_any_change_changes_the_fingerprint(connect, north):
    connect(north)

    def draws(shared):
        first = tf.random.uniform([], 0, 9, tf.int32)
        second = tf.random.uniform([], 0, 9, tf.int32)
        return first * second + (first if shared else second)

    programs = [
        program(lambda x, _: x - 1),
        program(lambda x, _: x - 2),
        program(lambda x, _: 1 - x),
        program(lambda x, _: x + 1),
        program(lambda x, _: x + 1, tff.federated_max),
        program(lambda x, _: x + 1, lambda values: tff.federated_secure_sum(values, 9999)),
        program(lambda x, steps: steps.reduce(x, lambda a, b: a + b)),
        program(lambda x, steps: steps.reduce(x, lambda a, b: a * b)),
        program(lambda x, steps: steps.map(lambda b: b + 1).reduce(x, lambda a, b: a * b)),
        program(lambda x, steps: steps.map(lambda b: b + 2).reduce(x, lambda a, b: a * b)),
        program(lambda x, _: x + draws(shared=True)),
        program(lambda x, _: x + draws(shared=False)),
    ]
    found = [refused_fingerprint(north, each, ["ada"]) for each in programs]
    assert len(set(found)) == len(programs)
    assert refused_fingerprint(north, program(lambda x, _: x - 1), ["bo", "cy"]) == found[0]


def test_an_approval_from_the_first_version_still_holds(connect, north):
    """If this fails, sites' policies would stop working: keep the old fingerprints valid."""
    connect(north)
    proto = syntax.Proto.FromString((KEPT / "program-v1.pb").read_bytes())
    stack = tff.framework.get_context_stack()
    kept = tff.framework.ConcreteComputation(computation_proto=proto, context_stack=stack)
    north.rule(**json.loads((KEPT / "policy-v1.json").read_text()))
    assert kept(["ada", "bo"]) == 33


def test_an_unknown_kind_of_computation_has_no_fingerprint():
    with pytest.raises(ComputationError, match="object has no fingerprint"):
        fingerprints._expression(syntax.Struct((None,), (object(),)), {})


def test_an_approved_program_sends_no_more_than_its_description_said(connect, north):
    @tff.tensorflow.computation(np.str_)
    def understated(name):
        numbers = tf.range(client_total(name))
        numbers.set_shape([3])  # True of ada, and not of bo.
        return numbers

    each = tff.federated_computation(lambda ids: tff.federated_map(understated, ids), IDS)
    (seen,) = stages(each, ["ada"])
    assert [leaf["shape"] for leaf in seen.description["leaves"]] == [[3]]
    connect(north)
    north.rule(approved=[seen.fingerprint])
    assert each(["ada"])[0].tolist() == [0, 1, 2]
    with pytest.raises(PolicyError, match=r"rule approved.*shape that its graphs declare"):
        each(["bo"])
    assert north.audited()[-1]["bytes_sent"] == 0
