"""Exports a model as a static folder that runs in a browser."""
