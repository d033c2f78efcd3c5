"""Hadoop Streaming's command line."""

import re
from collections import defaultdict, deque
from collections.abc import Sequence

from rayreduce.errors import RayReduceError

_SWITCHES = {
    "background",
    "debug",
    "h",
    "help",
    "info",
    "lazyOutput",
    "overwrite",
    "resume",
    "verbose",
}
_LISTS = {"cacheArchive", "cacheFile", "file", "input"}  # these take every word up to the next flag
_SINGLES = {
    *("D", "archives", "conf", "files", "fs", "jt", "libjars", "tokenCacheFile"),
    *("output", "mapper", "combiner", "reducer", "numReduceTasks", "partitioner", "cmdenv", "io"),
    *("inputformat", "inputreader", "outputformat", "mapdebug", "reducedebug"),
    *("additionalconfspec", "dfs", "jobconf", "address", "runner"),
}

_WORD = re.compile(r"""'([^']*)'?|"([^"]*)"?|([^ '"]+)""")
_QUOTED = re.compile(r'\A"([^"]*)"\Z')  # Hadoop's parser drops the quotes around a whole value
_PATH = re.compile(
    r"(?:\w+://[^/:,]*:[^/@]*@)?"  # a login
    r"(?:\{(?:[^{}]|\{[^{}]*\})*\}|\?\w[\w.-]*=(?:[^,]|,(?!/|\w+:/))*|[^,])+"
)


class Arguments:
    """The values of each flag, in the order given."""

    def __init__(self, words: Sequence[str]) -> None:
        self._values: dict[str, list[str]] = defaultdict(list)
        rest = deque(words)
        if rest and rest[0] in ("dumptb", "loadtb"):
            raise RayReduceError(f"{rest[0]} is not supported, as typedbytes is not.")
        if rest and rest[0] == "streamjob":
            rest.popleft()
        while rest:
            self._take(rest)

    def _take(self, rest: deque[str]) -> None:
        word = rest.popleft()
        flag = word.lstrip("-")
        if flag == word:
            raise RayReduceError(
                f"{word!r} follows no flag. A command with arguments needs quotes around it, as "
                'in -mapper "python3 mapper.py".'
            )
        if word.startswith("-D") and flag != "D":
            flag = "D"
            rest.appendleft(word[2:])
        elif "=" in flag:
            flag, _, value = flag.partition("=")
            rest.appendleft(value)
        if flag in _SWITCHES:
            self._values[flag].append("")
            return
        if flag not in _SINGLES | _LISTS:
            raise RayReduceError(f"{word} is not a Streaming flag. -help lists them.")
        if not rest or (rest[0].startswith("-") and rest[0].lstrip("-") in _SINGLES | _LISTS):
            raise RayReduceError(f"{word} needs a value.")
        values = [rest.popleft()]
        while flag in _LISTS and rest and not rest[0].startswith("-"):
            values.append(rest.popleft())
        self._values[flag] += [_QUOTED.sub(r"\1", value) for value in values]

    def __contains__(self, flag: str) -> bool:
        return flag in self._values

    def all(self, *flags: str) -> list[str]:
        return [value for flag in flags for value in self._values.get(flag, ())]

    def first(self, *flags: str) -> str | None:
        return next(iter(self.all(*flags)), None)

    def pairs(self, flag: str) -> list[tuple[str, str]]:
        """The `NAME=VALUE` settings of a flag."""
        pairs = []
        for setting in self.all(flag):
            name, equals, value = setting.partition("=")
            if not (name.strip() and equals):
                raise RayReduceError(f"-{flag} {setting} sets nothing. Write -{flag} NAME=VALUE.")
            pairs.append((name.strip(), value))
        return pairs


def split_command(command: str) -> list[str]:
    """Spaces and quotes end a word, and nothing else is special: there is no shell."""
    return [word for groups in _WORD.findall(command) if (word := "".join(groups))]


def split_paths(paths: str) -> list[str]:
    """A list of paths, cut at the commas that are not in a glob's braces, a password or a query."""
    return _PATH.findall(paths)
