"""What users call: Job, Pipeline, handles, results and the Client."""
