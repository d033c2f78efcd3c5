"""What the user's code imports and assigns, read from its bytecode."""

import dis
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import pairwise
from types import CodeType

_IMPORTING = {"import_module", "__import__", "modules"}
_SETTING = {"setattr", "delattr", "patch", "vars", "__dict__", "modules"}
_UNPICKLING = re.compile(r"(?<![a-z])load|pickle|dill|shelve|__main__")
_IMPORT_NAME = dis.opmap["IMPORT_NAME"]


def nested(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of every function and class in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


@lru_cache(4096)
def imports(code: CodeType) -> frozenset[str]:
    """The modules that `code` may import. A relative name keeps its leading dots."""
    names = set()
    for each in nested(code):
        if _IMPORTING.intersection(each.co_names):
            names.update(_strings(each))
        if _IMPORT_NAME in each.co_code[::2]:
            steps = _steps(each)
            for level, step in zip(steps, steps[2:], strict=False):
                if step.opcode == _IMPORT_NAME:
                    names.add("." * level.argval + step.argval)
    return frozenset(names)


@lru_cache(256)
def rebound_globals(code: CodeType) -> frozenset[str]:
    """The names that `code` assigns under a `global` statement."""
    steps = (step for each in nested(code) for step in dis.get_instructions(each))
    return frozenset(step.argval for step in steps if step.opname == "STORE_GLOBAL")


@lru_cache(4096)
def globals_read(code: CodeType) -> frozenset[str]:
    steps = (step for each in nested(code) for step in dis.get_instructions(each))
    return frozenset(step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))


@lru_cache(4096)
def words(code: CodeType) -> frozenset[str]:
    """The words in the names and the string constants of `code`."""
    texts = (text for each in nested(code) for text in (*each.co_names, *_strings(each)))
    return words_in(" ".join(texts))


def words_in(text: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", text))


def imports_by_name(words: frozenset[str] | set[str]) -> bool:
    """Whether code with these words may compute the name of a module."""
    return not _IMPORTING.isdisjoint(words)


def may_unpickle(code: CodeType) -> bool:
    names = {name.lower() for each in nested(code) for name in each.co_names}
    if any("json" in name for name in names):
        names.discard("loads")
    return any(map(_UNPICKLING.search, names))


def mentions(code: CodeType, words: Iterable[str]) -> bool:
    """Whether any of `words` is part of a name that `code` uses."""
    names = " ".join(name for each in nested(code) for name in each.co_names).lower()
    return any(word in names for word in words)


@lru_cache(4096)
def sets_attributes(code: CodeType) -> bool:
    """Whether `code` may set or delete an attribute of anything but `self`."""
    return any(_SETTING.intersection(each.co_names) or _stored(each) for each in nested(code))


def sets_attribute(code: CodeType, name: str) -> bool:
    """Whether `code` may set or delete an attribute called `name`."""
    for each in nested(code):
        if _SETTING.intersection(each.co_names) and any(
            text == name or text.endswith(f".{name}") for text in _strings(each)
        ):
            return True
        if name in each.co_names and name in _stored(each):
            return True
    return False


def assigns(code: CodeType, name: str) -> bool:
    """Whether `code` may set a global or an attribute called `name`."""
    is_computed = not _SETTING.isdisjoint(code.co_names) or "globals" in code.co_names
    return is_computed or name in rebound_globals(code) or sets_attribute(code, name)


def _stored(code: CodeType) -> set[str]:
    names = set()
    for owner, step in pairwise(_steps(code)):
        # From Python 3.13 on, one instruction may load two variables.
        target = owner.argval[-1:] if isinstance(owner.argval, tuple) else (owner.argval,)
        if step.opname in ("STORE_ATTR", "DELETE_ATTR") and target != ("self",):
            names.add(step.argval)
    return names


def _steps(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


def _strings(code: CodeType) -> list[str]:
    return [constant for constant in code.co_consts if isinstance(constant, str)]
