"""Hadoop Streaming: from its command line to a job whose roles are piped commands."""
