"""Turns tensors into a list of dispatches: fusion, layouts, precision and memory."""
