"""Partitioned tables: columns that are kept in the names of folders, as `day=2024-03-13/`."""
