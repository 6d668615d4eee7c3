"""Notices stalls from outside the ranks, and explains them. Nothing in here imports torch."""
