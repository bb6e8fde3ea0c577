"""Tables 1 to 3 of the paper: the mean and standard deviation of the test MAE over 30 trials."""

PUBLISHED = {
    "A": {
        "SAM": {"task1": (0.040, 0.000), "task2": (0.334, 0.004)},
        "ANN": {"task1": (0.169, 0.029), "task2": (1.279, 0.107)},
        "KASAM": {"task1": (0.042, 0.001), "task2": (0.977, 0.055)},
        "KASAM+PR": {"task1": (0.042, 0.001), "task2": (0.051, 0.001)},
    },
    "B": {
        "SAM": {"task1": (0.092, 0.002), "task2": (0.144, 0.003)},
        "ANN": {"task1": (0.311, 0.005), "task2": (1.465, 0.080)},
        "KASAM": {"task1": (0.042, 0.001), "task2": (0.875, 0.376)},
        "KASAM+PR": {"task1": (0.045, 0.007), "task2": (0.061, 0.008)},
    },
    "C": {
        "SAM": {"task1": (0.430, 0.003), "task2": (0.467, 0.004)},
        "ANN": {"task1": (0.427, 0.003), "task2": (1.004, 0.021)},
        "KASAM": {"task1": (0.042, 0.001), "task2": (0.748, 0.137)},
        "KASAM+PR": {"task1": (0.042, 0.001), "task2": (0.063, 0.008)},
    },
}


def agrees(measured: float, mean: float, std: float) -> bool:
    """Within two published standard deviations, or 0.003 if that is more."""
    return abs(measured - mean) <= max(2 * std, 0.003)
