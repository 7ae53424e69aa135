"""Looks inside a run: its answers, its times, its shaders and its best schedules."""
