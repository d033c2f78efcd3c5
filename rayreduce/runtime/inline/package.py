"""A job's code, files and broadcasts, for tasks that run in its driver."""

import io
import tempfile
from typing import Any

from rayreduce.spec import layout
from rayreduce.spec.work import Submission
from rayreduce.tasks import files


class InlinePackage:
    def __init__(self, submission: Submission) -> None:
        self.bare = layout.only(submission.package, layout.BARE)
        self._package, self._references = submission.package, submission.references
        self._folder: str | None = None

    def ready(self) -> bytes:
        if layout.has_files(self._package):
            self.close()  # removes the folder of an earlier, failed try
            self._folder = tempfile.mkdtemp(prefix="rayreduce-files-")
            self._package = layout.unpack(io.BytesIO(self._package), self._folder)
        return self._package

    def reference(self, name: str) -> Any:
        return self._references[name]

    def snapshot(self, name: str) -> None:
        """Always None: in the driver, a broadcast already has its value."""

    def close(self) -> None:
        if self._folder:
            files.remove(self._folder)
