"""Hadoop's SequenceFiles."""

from rayreduce.formats.moved import classes_in

__getattr__ = classes_in("sequence_file.input")
