"""Logged values: queued in the step, reduced over ranks now and then, and handed to the loggers."""
