"""Carries out the scheduler's commands: in this process (`inline`), or on Ray (`tracker`).

driver ── remote ──> JobTracker ── dispatch ──> MapSlot, ReduceSlot
                      │  journal    │  pool       attempt, fetch, heartbeat, capture
                      │  nodes      │  shuffle
                      │  record     └─ agent
"""
