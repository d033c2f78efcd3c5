"""How map output reaches the reduces. Nothing here knows of Ray.

partitions   how many there are, and which of them a segment holds
segment      one object of the shuffle, and its place in input order
blocks       a segment's bytes: Arrow batches, checksummed and perhaps compressed
cutting      in a map: a spill into segments
index        on a node: the segments that it holds, and which to merge
merging      on a node: many thin segments into a few thick ones
gathering    in a reduce: its records out of the segments
ordering     in a reduce: those of thin segments back into input order
"""
