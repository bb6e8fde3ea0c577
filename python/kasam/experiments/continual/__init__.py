"""The KASAM paper's experiments on forgetting (van Deventer and others, 2022)."""
