"""The job history: what is kept of each job after its driver and its Ray are gone.

A job is two files in `RAYREDUCE_HOME/history`, on the machine where its scheduler ran:

    ID.json     its status, rewritten as the job runs
    ID.events   its attempts and what they printed: msgpack entries, only ever appended

The writer holds a lock on the second. So any process can tell a running job from one whose driver
was killed, and can stop it by creating a file `ID.kill`. Nothing here needs Ray.
"""
