"""Schedules: how the work of a kernel is spread over a GPU's invocations."""
