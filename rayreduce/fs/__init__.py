"""Files, wherever they are stored; and, as `rr.fs`, the block store.

    rr.fs.put("books/", "rrfs:///books")      also get, ls, cat, rm, mv, du and fsck
    rr.fs.filesystem()                        the store as a `pyarrow.fs.FileSystem`
    rr.fs.open_input_file("/books/emma.txt")  any method of that file system

The block store is a higher layer, so these names load on first use.
"""

import pkgutil
from typing import Any

_COMMANDS = ("put", "get", "ls", "cat", "rm", "mv", "du", "fsck", "decommission", "recommission")
_METHODS = (
    *("copy_file", "create_dir", "delete_dir", "delete_dir_contents", "delete_file", "equals"),
    *("get_file_info", "move", "normalize_path", "open_append_stream", "open_input_file"),
    *("open_input_stream", "open_output_stream", "type_name"),
)


def filesystem() -> Any:
    """The block store as a `pyarrow.fs.FileSystem`, for any library's `filesystem=`."""
    return pkgutil.resolve_name("rayreduce.blockstore.filesystem:arrow_filesystem")()


def __getattr__(name: str) -> Any:
    if name in _COMMANDS:
        return pkgutil.resolve_name(f"rayreduce.blockstore.commands:{name}")
    if name in _METHODS:
        return getattr(filesystem(), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return ["filesystem", *_COMMANDS, *_METHODS]
