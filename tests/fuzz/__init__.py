"""Seeded random graphs and mutated files. `python -m fuzz` runs the long mode."""
