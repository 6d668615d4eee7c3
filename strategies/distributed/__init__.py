"""The ranks of a job, their places in the data, and how they communicate."""
