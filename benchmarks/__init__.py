"""Measurements of texelrt beside its peers. See README.md in this folder."""
