"""Reads examples from line-aligned files, record files and rows in memory."""
