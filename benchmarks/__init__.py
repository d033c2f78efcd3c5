"""rayreduce beside its peers. Each module here that has `ROWS` is a suite: see README.md."""
