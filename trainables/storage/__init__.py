"""This package stores files so that a killed process leaves nothing half written.

`files.py` has the atomic writes, and `cache.py` builds the machine's cache on them. For folders at a URL,
`urls.py` finds the file system, `remote.py` moves single files, and `replica.py` syncs whole folders.
"""
