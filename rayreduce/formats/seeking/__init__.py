"""Entering a gzip or bzip2 file in the middle, so that many maps can share it.

The planner decompresses the file once. That checks it, and finds its seek points: the places from
which decompression can start, each with its offset in the content. A split carries its own point,
and its reader sees the content as a plain file.

A gzip file's points lie in the file itself. bzip2 is too slow to decompress twice, so the planner
leaves a copy in zstd among the job's temporary files, and the points lie in that.
"""
