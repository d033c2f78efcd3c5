"""The JobTracker's pages: served live, written as a report, or shown in a notebook.

All three come from one set of templates. The pages are complete as the server sends them, and
their only script fetches them again.
"""
