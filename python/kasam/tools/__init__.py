"""Tools that inspect or change every spline layer in a module."""
