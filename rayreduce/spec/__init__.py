"""A job as plain data: its settings, roles, partitioners and built-in reducers."""
