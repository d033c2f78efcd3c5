"""SQL queries as input."""

from rayreduce.formats.moved import classes_in

__getattr__ = classes_in("sql.input")
