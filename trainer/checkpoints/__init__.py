"""Checkpoints: their files, their contents, and which of them a run keeps."""
