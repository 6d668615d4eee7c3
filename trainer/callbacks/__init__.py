"""What instep adds to every run: its checkpoint callback, the progress display and the summaries."""
