"""Entering a gzip or bzip2 file in the middle, so that many maps can share it.

The planner decompresses the file once. That checks it, and finds its seek points: the places from
which decompression can start, each with its offset in the content. A split carries its own point,
and its reader sees the content as a plain file.
"""
