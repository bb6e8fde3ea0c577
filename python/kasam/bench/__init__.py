"""Baselines, and the races against them that `kasam bench` and benchmarks/ run."""

from kasam.bench.dense import to_dense

__all__ = ["to_dense"]
