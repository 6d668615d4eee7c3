"""One call of `fit`, `validate`, `test` or `predict`: checking it, building its parts, and returning its state."""
