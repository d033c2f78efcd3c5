"""The folder where this machine keeps blocks and job history."""

import os
from pathlib import Path

import platformdirs


def home() -> Path:
    named = os.environ.get("RAYREDUCE_HOME")
    return (
        Path(named).expanduser().absolute() if named else platformdirs.user_data_path("rayreduce")
    )
