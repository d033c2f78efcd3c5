"""In a slot: a process that runs one attempt at a time."""
