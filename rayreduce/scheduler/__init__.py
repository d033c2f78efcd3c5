"""Every decision about every job, as a state machine: events in, commands out, time passed in.

Nothing here uses Ray, reads a clock or touches a file. `core.Scheduler` is the entry point, and
`events`, `commands` and `status` define its interface.
"""
