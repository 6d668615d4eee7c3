"""Loaders become sources, which give each rank its share of every global batch."""
