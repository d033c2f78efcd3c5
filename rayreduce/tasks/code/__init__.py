"""The user's code and settings, on their way from the driver to a task. Begin with `travel`."""

from rayreduce.tasks.code.travel import Code  # the first release's packages look for it here

__all__ = ["Code"]
