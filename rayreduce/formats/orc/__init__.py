"""ORC files, through Arrow."""
