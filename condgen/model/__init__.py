"""Assembles tasks from shared modules, runs them, and keeps them in a folder."""
