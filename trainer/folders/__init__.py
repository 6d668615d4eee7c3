"""Folders that runs write in: atomic files, locks, and the record of each start."""
