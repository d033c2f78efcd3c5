"""The monitoring pages: served live, written as a report, or shown in a notebook.

All three come from one set of templates. The server sends complete pages, and their only script
fetches them again to keep them current.
"""
