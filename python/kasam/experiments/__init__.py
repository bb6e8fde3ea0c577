"""The papers' experiments, as `kasam reproduce` runs them."""
