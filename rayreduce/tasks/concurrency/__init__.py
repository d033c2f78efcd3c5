"""Several calls of a mapper or a reducer in flight at once, with their output in input order."""
