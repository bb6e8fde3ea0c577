"""Modules that hold parameters and call one op."""
