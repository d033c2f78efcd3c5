"""In the driver: submitting a job to the JobTracker, and following it."""
