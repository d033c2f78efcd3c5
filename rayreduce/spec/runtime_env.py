"""Checks the keys of a `runtime_env`. Ray silently ignores unknown keys, as if for a plugin."""

import os
from collections.abc import Iterable

from rayreduce.errors import RayReduceError, brief

KEYS = (
    *("conda", "config", "container", "env_vars", "excludes", "image_uri", "java_jars", "nsight"),
    *("pip", "preload_modules", "py_executable", "py_modules", "rocprof_sys", "uv"),
    *("worker_process_setup_hook", "working_dir"),
)
_PLUGINS = "RAY_RUNTIME_ENV_PLUGINS"


def check_keys(keys: Iterable[object]) -> None:
    if os.environ.get(_PLUGINS):
        return
    for key in keys:
        if key not in KEYS and not str(key).startswith("_"):  # Ray adds some for its own use
            from difflib import get_close_matches

            close = get_close_matches(str(key).lower(), KEYS, 1)
            advice = f"Did you mean {close[0]!r}?" if close else f"Its keys are {', '.join(KEYS)}."
            raise RayReduceError(
                f"runtime_env has no key {brief(key)}. {advice} "
                f"For a plugin's key, set {_PLUGINS} here as it is on the cluster."
            )
