"""The small things that every part of a run shares: settings, progress, hooks and random seeds."""
