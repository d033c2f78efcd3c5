"""Parquet files."""

from rayreduce.formats.moved import classes_in

__getattr__ = classes_in("parquet.input", "parquet.output")
