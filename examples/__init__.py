"""The models and data of the bundled experiments."""
