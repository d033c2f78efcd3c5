"""Lines of text."""

from rayreduce.formats.moved import classes_in

__getattr__ = classes_in("text.plain", "text.n_lines")
