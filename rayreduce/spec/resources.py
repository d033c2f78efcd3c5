"""The resources that one attempt needs, under Ray's names for them."""

import math
import numbers
from collections.abc import Mapping

from rayreduce.errors import RayReduceError, brief
from rayreduce.sizes import format_size, parse_size

CPU, GPU, MEMORY = "CPU", "GPU", "memory"

_SMALLEST = 0.0001  # the smallest amount that Ray can count
_OTHER_SPELLINGS = {
    spelling: name
    for name, word in ((CPU, "cpu"), (GPU, "gpu"))
    for spelling in (word, f"{word}s", f"num_{word}s")
} | {"memory": MEMORY}


def parse_resources(given: object, setting: str) -> dict[str, float]:
    """Check a dict of resources. CPU defaults to 1, and memory is converted to bytes."""
    if not isinstance(given, Mapping):
        raise RayReduceError(
            f'{setting} must be a dict, such as {{"CPU": 2, "GPU": 1, "memory": "8GiB"}}, '
            f"not {brief(given)}."
        )
    needs = {CPU: 1.0}
    for name, amount in given.items():
        _check_name(name, setting)
        needs[name] = _amount(name, amount, f"{setting}[{name!r}]")
    return {name: amount for name, amount in needs.items() if amount or name == CPU}


def describe(resources: Mapping[str, float]) -> str:
    return ", ".join(
        f"{format_size(amount)} of memory" if name == MEMORY else f"{float(amount):g} {name}"
        for name, amount in resources.items()
    )


def _check_name(name: object, setting: str) -> None:
    if not (isinstance(name, str) and name) or name == "object_store_memory":
        raise RayReduceError(f"{setting} cannot ask for {brief(name)}.")
    if (right := _OTHER_SPELLINGS.get(name.lower(), name)) != name:
        raise RayReduceError(f"{setting} has {name!r}, which Ray calls {right!r}.")


def _amount(name: str, amount: object, setting: str) -> float:
    if name == MEMORY and isinstance(amount, str):
        return float(parse_size(amount, setting))
    is_number = isinstance(amount, numbers.Real) and not isinstance(amount, bool)
    number = float(amount) if is_number else math.nan  # type: ignore[arg-type]
    if not (number == 0 or _SMALLEST <= number < math.inf):
        raise RayReduceError(
            f"{setting} must be 0, or a number from {_SMALLEST} up, not {brief(amount)}."
        )
    if name == GPU and number > 1 and not number.is_integer():
        raise RayReduceError(f"{setting} must be a share of one GPU or whole GPUs, not {number:g}.")
    return number
