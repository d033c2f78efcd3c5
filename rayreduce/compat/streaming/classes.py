"""Java class names on a command line."""

import re
from collections.abc import Collection

from rayreduce.errors import RayReduceError

_HADOOP_CLASS = re.compile(r"(?:org\.apache\.hadoop\.(?:[a-z]+\.)+)?(\w+)")
_QUALIFIED = re.compile(r"(?:[a-z_][a-z0-9_]*\.)+[A-Z][\w$]{2,}")


def is_class_name(text: str) -> bool:
    return bool(_QUALIFIED.fullmatch(text))


def class_named(setting: str, name: str, known: Collection[str]) -> str:
    """Match `name` to one of Hadoop's `known` classes. Its package is optional."""
    if (match := _HADOOP_CLASS.fullmatch(name.strip())) and match[1] in known:
        return match[1]
    raise RayReduceError(
        f"The class {name} is not supported, as no Java runs here. "
        f"For {setting} there is {', '.join(known)}."
    )
