"""The ranks of a job, the share of the data that each takes, and how they communicate."""
