"""Writes a model for someone else: as a plain copy, or as one ONNX graph with the search inside."""
