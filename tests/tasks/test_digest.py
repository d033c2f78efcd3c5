"""Which edits of a script change the digest of its `mapper`."""

import sys
from types import ModuleType

import pytest

from rayreduce.tasks.resume.digest import Digester

IMPORTS = "import argparse, dataclasses, enum, functools, json, logging, re, typing, msgspec\n"


@pytest.fixture
def digest(tmp_path, monkeypatch):
    def digest(text):
        module = ModuleType("script")
        module.__file__ = str(tmp_path / "script.py")
        monkeypatch.setitem(sys.modules, "script", module)
        exec(IMPORTS + text, vars(module))
        return Digester().digest(module.mapper)

    return digest


@pytest.mark.parametrize(
    ("text", "before", "after"),
    [
        ("it = {}", "1", "1.0"),
        ("it = {{{}, ('b', 2)}}", "('a', 1)", "('a', 2)"),
        ("it = re.compile('{}')", "a", "b"),
        ("it = logging.getLogger('{}')", "a", "b"),
        ("it = argparse.Namespace(least={})", "1", "2"),
        ("it = functools.partial(max, {})", "1", "2"),
        ("def it(n={}): return n and it(n - 1)", "1", "2"),
        ("@functools.cache\ndef it(): return {}", "1", "2"),
        ("@functools.wraps(json.loads)\ndef it(text): return {}", "1", "2"),
        ("@functools.singledispatch\ndef it(n): return {}", "1", "2"),
        ("from random import {} as it, random\nrandom()", "choice", "sample"),
        ("@dataclasses.dataclass\nclass it:\n  n: {}", "int", "float"),
        ("class it(typing.NamedTuple):\n  n: {}", "int", "float"),
        ("class it(msgspec.Struct):\n  n: int = {}", "1", "2"),
        ("class it:\n  @property\n  def n(self): return {}", "1", "2"),
        ("class M(type):\n  def n(cls): return {}\nclass it(metaclass=M): pass", "1", "2"),
        (
            "class L(enum.Enum):\n  A, B, C = 1, 2, 3\n  def bad(self): return self in it\n"
            "it = {{L.A, L.{}}}",
            "B",
            "C",
        ),
    ],
)
def test_only_what_the_function_uses_counts(digest, text, before, after):
    def script(value):
        return f"{text.format(value)}\ndef mapper(): return it\n"

    assert digest(script(before)) == digest(f"# A comment.\nother = 1\n{script(before)}")
    assert digest(script(before)) != digest(script(after))


def test_a_scripts_own_flag_for_a_resume_does_not_count(digest):
    script = "it = argparse.Namespace(resume={})\ndef mapper(): return it"
    assert digest(script.format(True)) == digest(script.format(False))
