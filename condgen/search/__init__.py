"""Finds likely outputs of any ConditionalLM."""
