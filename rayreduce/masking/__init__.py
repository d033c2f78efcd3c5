"""Keeps secrets out of text: those of an environment by value, and others by their shape.

A cut can make a secret unrecognisable, so text for a message is shortened only through
`shortening`, which masks first. Every search takes time in proportion to the text.
"""
