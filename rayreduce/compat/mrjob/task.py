"""What a task runs: `python task.py SCRIPT --step-num=N --mapper ...`.

It runs the user's script as mrjob's own runners do, with the same lines in and out, but spends far
less on each record. It is shipped with the job and imports nothing of ours, so it starts quickly
and under any Python from 3.10 on.
"""

import gc
import importlib
import json
import os
import pkgutil
import re
import shlex
import shutil
import sys
import time
import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from itertools import chain, groupby, islice
from operator import itemgetter
from typing import Any, NoReturn

Pairs = Iterable[tuple[Any, Any]]

# The runner speaks to the task through these variables.
CLASS = "RAYREDUCE_MRJOB_CLASS"
ORIGINAL = "RAYREDUCE_MRJOB_SCRIPT"
COMBINES = "RAYREDUCE_MRJOB_COMBINES"

_METHODS = {"mapper": "map_pairs", "combiner": "combine_pairs", "reducer": "reduce_pairs"}
_NUMBERS = frozenset({int, float, bool, type(None)})
_IMMUTABLE = _NUMBERS | {str}
_SPILL_BYTES = 96 << 20  # of a mapper's output, held for its combiner
_BYTES_PER_GROUP, _BYTES_PER_LINE, _BYTES_PER_NUMBER = 200, 100, 16
_BLOCK = 256  # lines that are parsed at once
_QUICK = 0.1  # seconds for a block
_COMMAS = bytes.maketrans(b"\t\n", b",,")
_CHUNK = 4096  # records between looks at the size


def _module(**contents: Any) -> types.ModuleType:
    module = types.ModuleType("stand-in")
    vars(module).update(contents)
    return module


def _deferred(name: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: pkgutil.resolve_name(name)(*args, **kwargs)


# What Python 3.12 and 3.13 removed, and what mrjob would import only for Spark steps.
_STAND_INS = {
    "pipes": _module(quote=shlex.quote),
    "distutils": _module(),
    "distutils.spawn": _module(find_executable=partial(shutil.which, mode=os.X_OK)),
    "distutils.version": _module(LooseVersion=lambda text: [*map(int, re.findall(r"\d+", text))]),
    "pyspark": None,
}
# These take half of a task's start-up time, and only a runner uses them.
_SPARED_IN_TASKS = {
    "yaml": None,
    "urllib.request": _module(
        **{name: _deferred(f"urllib.request:{name}") for name in ("pathname2url", "urlopen")}
    ),
}


def import_mrjob(*modules: str, is_task: bool = False) -> None:
    """Import parts of mrjob with stand-ins for some modules, which the user's script never sees."""
    stand_ins: dict[str, Any] = _STAND_INS | (_SPARED_IN_TASKS if is_task else {})
    lent = {name: module for name, module in stand_ins.items() if name not in sys.modules}
    sys.modules.update(lent)
    try:
        for module in modules:
            importlib.import_module(module)
    finally:
        for name in lent:
            del sys.modules[name]


def _speed_up_json() -> None:
    """Replace mrjob's JSON calls with ones that give the same text but skip per-call set-up."""
    from mrjob.protocol import StandardJSONProtocol

    encoder: Any = json.encoder
    if encoder.c_make_encoder is None:
        return
    default, quote = json.JSONEncoder().default, encoder.encode_basestring_ascii
    encode = encoder.c_make_encoder(None, default, quote, None, ": ", ", ", False, False, True)
    scan = json.JSONDecoder().scan_once  # type: ignore[attr-defined]

    def dumps(_: object, value: Any) -> bytes:
        return "".join(encode(value, 0)).encode()

    def loads(_: object, raw: bytes) -> Any:
        text = raw.decode()
        try:
            value, end = scan(text, 0)
        except StopIteration:
            return json.loads(text)
        return value if end == len(text) else json.loads(text)

    StandardJSONProtocol._dumps, StandardJSONProtocol._loads = dumps, loads


def _stock_protocol(method: Callable[..., Any]) -> str | None:
    """The name of the protocol that `method` belongs to, if it is mrjob's own and keeps types."""
    from mrjob.protocol import _KeyCachingProtocol

    kind = type(getattr(method, "__self__", None))
    is_stock = kind.__module__ == "mrjob.protocol" and issubclass(kind, _KeyCachingProtocol)
    return kind.__name__ if is_stock else None


class _RecentLines(dict[bytes, tuple[Any, Any]]):
    """The current key's lines, decoded. A reducer's input repeats itself a great deal."""

    def __init__(self, read: Callable[[bytes], tuple[Any, Any]]) -> None:
        self._read, self._key = read, None

    def __missing__(self, line: bytes) -> tuple[Any, Any]:
        key, value = pair = self._read(line.rstrip(b"\r\n"))
        if key is not self._key or len(self) > _CHUNK:
            self._key = key
            self.clear()
        if type(value) in _IMMUTABLE and len(line) < 200:
            self[line] = pair
        return pair


def _decode(lines: Iterator[bytes], read: Callable[[bytes], tuple[Any, Any]]) -> Pairs:
    if not (protocol := _stock_protocol(read)):
        return (read(line.rstrip(b"\r\n")) for line in lines)
    one_by_one = partial(map, _RecentLines(read).__getitem__)
    if protocol != "StandardJSONProtocol":
        return one_by_one(lines)
    return chain.from_iterable(_parse_block(block) or one_by_one(block) for block in _blocks(lines))


def _blocks(lines: Iterator[bytes]) -> Iterator[list[bytes]]:
    """Group lines into blocks. They stay small for a slow job, since reading counts as progress."""
    size = 1
    while block := list(islice(lines, size)):
        began = time.monotonic()
        yield block
        size = min(2 * size, _BLOCK) if time.monotonic() - began < _QUICK else max(size // 2, 1)


def _parse_block(lines: list[bytes]) -> Pairs | None:
    """Parse lines of two JSON values in one call.

    None if a key is not a scalar, or on any error.
    """
    text = b"\n" + b"".join(lines)
    if b"\n[" in text or b"\n{" in text:  # mrjob gives a group's records one and the same key
        return None
    try:
        flat = json.loads(f"[{text[1:-1].translate(_COMMAS).decode()}]")
    except ValueError:
        return None
    is_regular = len(flat) == 2 * len(lines) == 2 * text.count(b"\t") == 2 * text.count(b"\n") - 2
    return zip(flat[::2], flat[1::2], strict=True) if is_regular else None


def _emit(job: Any, pairs: Pairs, write: Callable[[Any, Any], bytes]) -> None:
    out = job.stdout.write
    is_json = _stock_protocol(write) == "StandardJSONProtocol"
    quote = json.encoder.encode_basestring_ascii
    for key, value in pairs:
        if type(value) is int and type(key) is str and is_json:
            out(f"{quote(key)}\t{value}\n".encode())
        else:
            out(write(key, value) + b"\n")


def _is_stock(job: Any, *methods: str) -> bool:
    codes = (getattr(getattr(job, name), "__code__", None) for name in methods)
    return all(code and code.co_filename == sys.modules["mrjob.job"].__file__ for code in codes)


def _output(step: Any, role: str, inputs: Pairs) -> Iterator[tuple[Any, Any]]:
    """What a role yields for each of `inputs`, and before and after them."""
    init, call, final = (step[f"{role}{part}"] for part in ("_init", "", "_final"))

    def results() -> Iterator[Pairs]:
        yield (init and init()) or ()
        for key, value in inputs:
            yield call(key, value) or ()
        yield (final and final()) or ()

    return chain.from_iterable(results())


def _apply(job: Any, step_num: int, role: str, pairs: Pairs) -> Iterator[tuple[Any, Any]]:
    """Like mrjob's `map_pairs` and the others, but without a generator around each record."""
    method, step = _METHODS[role], job._get_step(step_num, sys.modules["mrjob.step"].MRStep)
    is_stock = _is_stock(job, method, "_combine_or_reduce_pairs")
    if not is_stock or not step[role] or step["mapper_raw"]:
        output: Pairs = getattr(job, method)(pairs, step_num=step_num)
        return iter(output)
    if role != "mapper":
        pairs = ((key, (v for _, v in group)) for key, group in groupby(pairs, itemgetter(0)))
    return _output(step, role, pairs)


def _run_role(role: str, job: Any, step_num: int = 0) -> None:
    read, write = job.pick_protocols(step_num, role)
    is_piped = _is_stock(job, "_read_input") and not job.options.args
    lines = iter(job.stdin if is_piped else job._read_input())
    pairs = _apply(job, step_num, role, _decode(lines, read))
    if role == "mapper" and os.environ.get(COMBINES):
        _Combiner(job, step_num).run(pairs, write)
    else:
        _emit(job, pairs, write)


def _size_of_keys(groups: dict[str, Any], known: int) -> int:
    """The memory of the keys that came after the first `known`."""
    new = list(islice(reversed(groups), len(groups) - known))
    return len(new) * _BYTES_PER_GROUP + sum(map(len, new))


class _Combiner:
    """Runs a step's combiner in its mapper's process, on a fresh job for each spill."""

    def __init__(self, job: Any, step_num: int) -> None:
        self._mapper, self._step_num = job, step_num
        self._read, self._write = job.pick_protocols(step_num, "combiner")
        self._sorts_values = job.sort_values()
        self._has_run = False

    def run(self, pairs: Iterator[tuple[Any, Any]], write: Callable[[Any, Any], bytes]) -> None:
        protocol = _stock_protocol(write)
        if protocol and protocol == _stock_protocol(self._read) and not self._sorts_values:
            pairs = self._combine_numbers(pairs)
        lines, size = [], 0
        for key, value in pairs:
            lines.append(line := write(key, value) + b"\n")
            if (size := size + len(line) + _BYTES_PER_LINE) > _SPILL_BYTES:
                self._combine_lines(lines)
                lines, size = [], 0
        if lines or not self._has_run:
            self._combine_lines(lines)

    def _combine_numbers(self, pairs: Iterator[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
        """Combine for as long as keys are text and values are numbers, and return what is left.

        Those come out of a protocol as they went in, so they need not pass through it.
        """
        groups: defaultdict[str, list[Any]] = defaultdict(list)
        size, numbers = 0, _NUMBERS

        def combine() -> None:
            if groups:
                self._combine_groups(groups)
                groups.clear()

        for first in pairs:
            known = len(groups)
            for key, value in chain([first], islice(pairs, _CHUNK)):
                if type(key) is not str or type(value) not in numbers:
                    combine()
                    return chain([(key, value)], pairs)
                groups[key].append(value)
            size += _CHUNK * _BYTES_PER_NUMBER + _size_of_keys(groups, known)
            if size > _SPILL_BYTES:
                combine()
                size = 0
        combine()
        return pairs

    def _combine_groups(self, groups: dict[str, list[Any]]) -> None:
        job = self._fresh_job()
        step = job.steps()[self._step_num]
        inputs = zip(groups, map(iter, groups.values()), strict=True)
        _emit(job, _output(step, "combiner", inputs), self._write)

    def _combine_lines(self, lines: list[bytes]) -> None:
        lines.sort(key=None if self._sorts_values else lambda line: line.partition(b"\t")[0])
        job = self._fresh_job()
        pairs = _decode(iter(lines), self._read)
        _emit(job, _apply(job, self._step_num, "combiner", pairs), self._write)

    def _fresh_job(self) -> Any:
        self._has_run = True
        sys.argv = ["--combiner" if word == "--mapper" else word for word in sys.argv]
        return type(self._mapper)()


def run_as_main(script: str) -> dict[str, Any]:
    """Run a script as `__main__`. Unlike runpy, keep the module until exit, so its files flush."""
    module = sys.modules["__main__"] = sys.modules["__mrjob_main__"] = types.ModuleType("__main__")
    module.__file__ = sys.argv[0] = script
    with open(script, "rb") as file:
        code = compile(file.read(), script, "exec")
    exec(code, vars(module))
    return vars(module)


def _run_task_in(script: str) -> None:
    """Run `script` up to where it starts a job, then the task in that job's place, and no further.

    The script may be a driver of several jobs, and what it prints on the way is not a record.
    """
    from mrjob.job import MRJob

    name, execute, stdout = os.environ[CLASS], MRJob.execute, os.dup(1)

    def start(kind: Any) -> NoReturn:
        MRJob.execute = execute
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)
        (kind if kind.__name__ == name else getattr(sys.modules["__main__"], name))().execute()
        sys.exit()

    MRJob.run = classmethod(start)
    MRJob.execute = MRJob.make_runner = lambda job: start(type(job))
    os.dup2(2, 1)
    names = run_as_main(script)
    if MRJob.execute is not execute:  # a module that a driver imports needs no __main__ block
        start(names[name])


def _is_same(original: str, shipped: str) -> bool:
    """Whether this node has the original of a module or a package, just as it was shipped."""
    import filecmp

    if os.path.isdir(shipped):
        names = (name for name in os.listdir(shipped) if name.removesuffix(".py").isidentifier())
        return os.path.isdir(original) and all(
            _is_same(os.path.join(original, name), os.path.join(shipped, name))
            for name in names
            if name.endswith(".py") or os.path.isfile(os.path.join(shipped, name, "__init__.py"))
        )
    return all(map(os.path.isfile, (original, shipped))) and filecmp.cmp(original, shipped, False)


def _script_to_run(shipped: str) -> str:
    """The original script if this node has it, so that files beside it are found, as inline."""
    original = os.environ[ORIGINAL]
    return original if _is_same(original, shipped) else os.path.abspath(shipped)


class _Originals:
    """Imports shipped modules from the script's original folder, if this node has it."""

    def __init__(self) -> None:
        self._folder, self._shipped = (
            os.path.dirname(os.path.realpath(os.environ[ORIGINAL])),
            os.getcwd(),
        )

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        for file in (name, f"{name}.py") if path is None else ():
            if os.path.exists(shipped := os.path.join(self._shipped, file)) and _is_same(
                os.path.join(self._folder, file), shipped
            ):
                return PathFinder.find_spec(name, [self._folder])
        return None


def main() -> None:
    gc.set_threshold(100_000)  # the default would scan a spill's groups over and over
    del sys.argv[0]
    script = _script_to_run(sys.argv[0])
    sys.path = [each for each in sys.path if each != os.path.dirname(os.path.realpath(__file__))]
    import_mrjob("mrjob.job", is_task=True)
    sys.path[:0] = [os.getcwd(), os.path.dirname(script)]
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _Originals())
    from mrjob.job import MRJob

    def role(name: str) -> Callable[..., None]:
        stock, wrap = getattr(MRJob, f"run_{name}"), MRJob._wrap_protocols

        def run(job: Any, step_num: int = 0) -> None:
            is_custom = type(job)._wrap_protocols is not wrap
            (stock if is_custom else partial(_run_role, name))(job, step_num)

        return run

    for name in _METHODS:
        setattr(MRJob, f"run_{name}", role(name))
    _speed_up_json()
    gc.freeze()  # so that no collection scans our own objects, even at exit
    _run_task_in(script)


if __name__ == "__main__":
    main()
