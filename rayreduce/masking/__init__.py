"""Hides secrets in text. Those in the environment are found by value, others by their shape.

A cut can make a secret unrecognisable, so text for a message is shortened only through
`shortening`, which masks first. Every search takes linear time.
"""
