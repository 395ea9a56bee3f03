"""Finds TFF, and adapts its modules as they are imported.

`import fedexec` installs the finder. For a program that imports TFF first, `fedexec.pth` does.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from fedexec.compat import (
    deep_computations,
    default_context,
    distutils_version,
    keras_2,
    module_calls,
    optional_parts,
    privacy,
    protocol_checks,
    scalars,
    start_up_log,
)

# Surrounds the running of one module's code.
Adaptation = Callable[[ModuleType], AbstractContextManager]

VERSIONS = {"tensorflow_federated": "0.87.0", "tensorflow_privacy": "0.9.0"}
# Where the build puts its copies of those two, within a folder of `sys.path`.
BUNDLE = "fedexec_bundled"

_TFF = "tensorflow_federated.python"
_IMPL = f"{_TFF}.core.impl"
_ADAPTATIONS: dict[str, Sequence[Adaptation]] = {
    "tensorflow": [start_up_log.obey_log_level],
    "tensorflow_federated": [
        keras_2.warn_if_too_late,
        optional_parts.import_on_first_use,
        protocol_checks.accept_wrapped_containers,
    ],
    f"{_TFF}.aggregators.primitives": [module_calls.mark_assertion_as_used],
    f"{_TFF}.common_libs.py_typecheck": [keras_2.explain_type_errors],
    f"{_TFF}.simulation.baselines.emnist.emnist_models": [module_calls.draw_seeds_between_integers],
    f"{_TFF}.simulation.models.mnist": [module_calls.draw_seeds_between_integers],
    f"{_IMPL}.compiler.building_blocks": [deep_computations.copy_without_parsing],
    # A worker imports this one later than the rest of TFF, if at all.
    f"{_TFF}.learning.programs": [optional_parts.import_on_first_use],
    f"{_IMPL}.executor_stacks.executor_factory": [default_context.allow_missing_binary],
    f"{_IMPL}.types.dtype_utils": [scalars.cast_without_warning_filters],
    "tensorflow_privacy": [privacy.import_on_first_use],
    "tensorflow_privacy.privacy.dp_query.tree_range_query": [distutils_version.provide],
    "tensorflow_model_optimization": [distutils_version.provide],
}


def install() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
        keras_2.select()


def find_package(name: str) -> ModuleSpec | None:
    """An installed copy of TFF or tensorflow-privacy if there is one, and otherwise ours."""
    bundles = [str(Path(folder, BUNDLE)) for folder in sys.path]
    for folder in (*sys.path, *bundles):
        spec = PathFinder.find_spec(name, [folder])
        # Neither the module that only leads here, nor a folder that an uninstall left behind.
        if spec is not None and spec.origin and spec.submodule_search_locations:
            return spec
    return None


def is_adaptable(package: ModuleSpec) -> bool:
    """Other versions are left as they are, for the programs that want them."""
    version = Path(str(package.origin)).with_name("version.py")
    return version.is_file() and f"'{VERSIONS[package.name]}'" in version.read_text("utf-8")


def require_tff() -> None:
    name = "tensorflow_federated"
    package = find_package(name)
    if package is None:
        raise ModuleNotFoundError(
            "fedexec's copy of TensorFlow Federated is missing. It is added when fedexec is "
            "installed: in fedexec's source folder, run: pip install .",
            name=name,
        )
    if not is_adaptable(package):
        raise ModuleNotFoundError(
            f"fedexec needs TensorFlow Federated {VERSIONS[name]}, but {package.origin} is another "
            "version. For fedexec's own copy to be used, run: pip uninstall tensorflow-federated",
            name=name,
        )


def find_spec(name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
    if name not in _ADAPTATIONS:
        return None
    spec = find_package(name) if name in VERSIONS else PathFinder.find_spec(name, path)
    if spec is None or spec.origin is None:
        return None
    top = name.partition(".")[0]
    package: Any = spec if name == top else sys.modules[top].__spec__
    if top not in VERSIONS or is_adaptable(package):
        spec.loader = _AdaptingLoader(spec.loader, _ADAPTATIONS[name])  # type: ignore[assignment]
    return spec


class _Finder:
    find_spec = staticmethod(find_spec)


class _AdaptingLoader:
    def __init__(self, loader: Any, adaptations: Sequence[Adaptation]) -> None:
        self._loader, self._adaptations = loader, adaptations

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        with ExitStack() as stack:
            for adapt in self._adaptations:
                stack.enter_context(adapt(module))
            self._loader.exec_module(module)
