"""Every decision about every job, as a state machine: events in, commands out, time passed in.

Nothing here knows Ray, reads a clock or touches a file. `core.Scheduler` is the way in, and
`events`, `commands` and `status` hold its contract.
"""
