"""JSON lines."""

from rayreduce.formats.moved import classes_in

__getattr__ = classes_in("json_lines.objects", "json_lines.output")
