"""Input and output formats: splits, readers and writers."""
