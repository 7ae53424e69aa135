"""Runs on the CPU what has no GPU form, and what is too small to be worth a submit."""
