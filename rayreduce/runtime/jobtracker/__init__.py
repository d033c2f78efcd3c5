"""In the JobTracker: one actor for the cluster, which decides and holds no data."""
