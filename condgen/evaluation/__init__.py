"""Metrics, and the scoring of outputs with them."""
