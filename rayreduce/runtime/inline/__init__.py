"""The inline runner: a job in the driver's own process, with no Ray."""
