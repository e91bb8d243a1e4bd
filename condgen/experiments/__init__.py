"""Hyperparameter sweeps, and significance tests between systems."""
