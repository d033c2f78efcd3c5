"""Publishes a job's output, all or nothing, on any store.

    OUTPUT/_SUCCESS                   exists exactly when the output is complete
    OUTPUT/.rayreduce/_files          the `record` of the files that the last commit put here
    OUTPUT/_outputs/NAME/             a named output
    OUTPUT/_temporary/JOB/            the job's `area`, with a draft of each attempt's files
    OUTPUT/_temporary/JOB.lock-*/     the area of whoever holds the `lock`
    OUTPUT/_temporary/JOB.manifest    the `manifest` of a commit that is under way

`output` has the protocol. `uploads` is how areas work on S3, which cannot rename. `partitions` is
how a commit replaces only some of a table.
"""
