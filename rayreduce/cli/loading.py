"""From the JOB argument and its `--param` values to something that can run."""

import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import click

from rayreduce.api.job import Job, Pipeline, Runnable
from rayreduce.errors import RayReduceError, brief
from rayreduce.jobs import BUILT_INS
from rayreduce.tasks import describe_failure

_TYPES: dict[Any, Any] = {int: click.INT, float: click.FLOAT, bool: click.BOOL}


def load_job(reference: str, params: Mapping[str, str]) -> Runnable:
    """`reference` is a built-in's name, `file.py` for its `job`, or `file.py:name`."""
    try:
        found = _find(reference)
        if callable(found):
            found = found(**_arguments(found, params, reference))
        elif params:
            raise RayReduceError(
                f"{reference} takes no --param. To give it some, make its job a function that "
                "takes them and returns a Job."
            )
    except (RayReduceError, click.ClickException):
        raise
    except Exception as error:
        raise RayReduceError(
            f"Cannot load {reference}:\n{describe_failure(error).message}"
        ) from None
    if not isinstance(found, Runnable):
        raise RayReduceError(f"{reference} gives {brief(found)}, not an rr.Job or an rr.Pipeline.")
    if found.name:
        return found
    name = Path(reference).name.replace(".py", "", 1)
    return replace(found, name=name) if isinstance(found, Job) else Pipeline(found, name=name)


def _find(reference: str) -> Any:
    if reference in BUILT_INS:
        return pkgutil.resolve_name(BUILT_INS[reference])
    file, colon, name = reference.rpartition(".py:")
    path, name = (Path(f"{file}.py"), name) if colon else (Path(reference), "job")
    if path.suffix != ".py" or not path.is_file():
        raise RayReduceError(
            f"There is no job {reference}. Name a Python file, or one of {', '.join(BUILT_INS)}."
        )
    module = _import(path.absolute())
    if not hasattr(module, name):
        raise RayReduceError(
            f"{path} defines no `{name}`. Add `{name} = rr.Job(...)`, or name another: {path}:NAME."
        )
    return getattr(module, name)


def _import(path: Path) -> Any:
    """Import a job's file so that it can import its siblings.

    It is compiled from source, since cached bytecode can miss an edit made in the same second.
    """
    root, name = path.parent, path.stem.replace(".", "_")
    while (root / "__init__.py").is_file():  # so that relative imports work
        root, name = root.parent, f"{root.name}.{name}"
    while name in sys.modules or name in sys.stdlib_module_names:
        name += "_"
    sys.path[:0] = dict.fromkeys([str(path.parent), str(root)])
    sys.dont_write_bytecode = True
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def _arguments(make: Callable[..., Any], params: Mapping[str, str], job: str) -> dict[str, Any]:
    """The params as keyword arguments: text, unless an annotation or a default says otherwise."""
    signature = inspect.signature(make, eval_str=True)
    try:
        signature.bind(**params)
    except TypeError as error:
        accepted = ", ".join(signature.parameters) or "none"
        raise RayReduceError(
            f"{job}: {error}. Its parameters, each given as --param NAME=VALUE: {accepted}."
        ) from None
    arguments: dict[str, Any] = dict(params)
    for name in params.keys() & signature.parameters.keys():
        annotation, default = (p := signature.parameters[name]).annotation, p.default
        kinds = (
            (annotation, *get_args(annotation)) if annotation is not p.empty else (type(default),)
        )
        if str not in kinds and (kind := next(filter(_TYPES.get, kinds), None)):
            try:
                arguments[name] = _TYPES[kind].convert(params[name], None, None)
            except click.BadParameter as error:
                raise RayReduceError(f"--param {name}: {error.message}") from None
    return arguments
