"""The functions that `rr.batch` marks."""
