"""Schedules: what they hold, how they are written and stored, and whether one fits a model."""
