"""Input and output formats: splits, readers and writers."""

from rayreduce.formats.moved import register_old_names

register_old_names()
