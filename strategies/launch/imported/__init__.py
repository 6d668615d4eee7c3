"""Ranks import modules afresh. This package gives them what the script has changed in those modules since."""
