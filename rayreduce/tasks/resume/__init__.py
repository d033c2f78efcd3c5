"""Keeps a run's finished work in its area, so that a later run can resume from it.

`fingerprints` tells whether a stage has changed. `kept` defines what an area stores for a resume.
`takeover` runs when a job begins, and `leaving` when a job ends without committing.
"""
