"""Races on cases that nobody tuned for, through every interface."""
