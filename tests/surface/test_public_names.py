"""Pins what programs may rely on. A line of surface.txt may gain optional keywords, and no more."""

import argparse
import ast
import dataclasses
import inspect
from pathlib import Path

import pytest

import fedexec
from fedexec.cli.main import build_parser
from fedexec.clusters.local import LocalWorker
from fedexec.coordinator.proposal import Proposal
from fedexec.coordinator.reports import CallReport, WorkerReport
from fedexec.language.client_state import ClientState
from fedexec.stats.by_client import ByClient
from fedexec.stats.features import Features
from fedexec.stats.survival import LogRank

MODULES = (fedexec, fedexec.framework, fedexec.learning, fedexec.stats)
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in MODULES
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}
# Users are handed these, and never make one.
RETURNED = (fedexec.Federation, fedexec.learning.History, CallReport, WorkerReport, LocalWorker)
RETURNED += (fedexec.stats.Fit, Proposal, ClientState, Features, LogRank)
RETURNED += (ByClient,)


def parameters(function):
    signature = inspect.signature(function)
    public = [
        each.replace(annotation=each.empty)
        for each in signature.parameters.values()
        if not each.name.startswith("_") and each.name != "self"
    ]
    return str(inspect.Signature(public))


def members(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("fedexec")]
    names = {name for base in ours for name in vars(base)}
    if kind in RETURNED:
        names |= {
            node.attr
            for base in ours
            if not issubclass(base, tuple) or base is kind
            for node in ast.walk(ast.parse(inspect.getsource(base)))
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"
        }
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    for name in sorted(name for name in names if not name.startswith("_")):
        member = getattr(kind, name, None)
        yield f"{kind.__name__}.{name}{parameters(member) if callable(member) else ''}"


def names():
    for name, value in PUBLIC.items():
        if name.endswith("Strategy"):
            yield f"{name}.factory{parameters(value.factory)}"
        elif value in RETURNED:
            yield name
        else:
            yield f"{name}{parameters(value)}"
            yield from members(value) if inspect.isclass(value) else ()
    for kind in RETURNED:
        yield from members(kind)


def flags(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for inner in action.choices.values():
                yield inner.prog
                yield from flags(inner)
        elif action.dest != "help":
            yield f"{parser.prog} {' '.join(action.option_strings) or action.metavar}"


def surface():
    return [*names(), *flags(build_parser())]


def test_the_public_signatures_and_flags_are_as_pinned():
    assert surface() == Path(__file__).with_name("surface.txt").read_text().splitlines()


@pytest.mark.parametrize("name", PUBLIC)
def test_every_public_name_is_documented(name):
    reference = (Path(__file__).parents[2] / "docs/reference.md").read_text()
    assert PUBLIC[name].__doc__
    assert f"`{name.rpartition('.')[2]}" in reference
