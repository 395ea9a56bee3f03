"""Reads a site's data in this process, through the services that a worker binds."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import fedexec
from fedexec.data.computations import example_fields
from fedexec.data.data_options import DataOptions
from fedexec.data.request import DATASET_SERVICE, Request
from fedexec.data.site import Site
from fedexec.errors import facts
from fedexec.graphs.failures import translate

# A value that must never be in the part of an error that leaves the site.
SECRET = "s3cr3t"


def open_site(path=None, *, name=None, cache_bytes=2**28, **options):
    return Site(DataOptions(data=path, **options), name=name, cache_bytes=cache_bytes)


def dataset(site, client, spec, *, columns=None, classes=None, **options):
    structure, fields = example_fields(spec, columns, classes)
    request = Request(fields=fields, **options).to_json()
    (variant,) = site.services[DATASET_SERVICE](tf.constant(request), tf.constant(client))
    return tf.data.experimental.from_variant(variant, structure)


def read(site, client, spec, **options):
    """A client's examples as a list for each field of `spec`, with text as `str`."""
    try:
        examples = list(dataset(site, client, spec, **options).as_numpy_iterator())
    except tf.errors.OpError as error:
        raise translate(error, {}) from None
    return {key: [_plain(example[key]) for example in examples] for key in spec}


def read_file(path, spec, *, flags=None, **options):
    # The site is used once, so it need not wait for the file system's clock to tick.
    with mock.patch("fedexec.data.consistent_read._TICK_SECONDS", 0):
        return read(open_site(path, name="c", **(flags or {})), "c", spec, **options)


def _plain(value):
    if isinstance(value, np.ndarray) and value.dtype == object:
        return [_plain(part) for part in value]
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value.tolist()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@contextlib.contextmanager
def refused(*phrases):
    """Expects a `DataError` whose public message has the phrases, and no secret."""
    with pytest.raises(fedexec.DataError) as caught:
        yield caught
    for phrase in phrases:
        assert phrase in facts(caught.value).message
    assert SECRET not in facts(caught.value).message
