"""Keeping a run's finished work in its area, and going on from it.

`fingerprints` tell whether a stage is still the same. `kept` is what an area holds for a resume.
`takeover` is how a run begins, and `leaving` how one ends that did not commit.
"""
