"""mrjob: a runner for the real package, which makes each step a Streaming job."""
