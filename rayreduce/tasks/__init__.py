"""One attempt, from start to end: plan, map, reduce, commit."""
