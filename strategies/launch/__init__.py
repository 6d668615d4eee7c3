"""Starts ranks, or joins those that exist, and brings their results or their first error back."""
