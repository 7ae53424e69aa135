"""Symbolic integers: sizes that the host evaluates, and indices that shaders evaluate."""
