"""Carries out the scheduler's commands. There is a folder for each process.

    driver ──> jobtracker ──> tasktracker ──> slot
               decides        one on a node   runs attempts

`inline` does all of it in the driver. The modules here are what those processes share.
"""
