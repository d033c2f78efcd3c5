"""Libraries that only some formats need."""

from importlib import import_module
from typing import Any

from rayreduce.errors import RayReduceError


def library(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise RayReduceError(
            f"This format needs the package {error.name or module}. Run "
            f'pip install "rayreduce[{extra}]" here and on every node that runs the job.'
        ) from None
