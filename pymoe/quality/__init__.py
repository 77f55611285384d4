"""Measuring what a routing costs in quality, and searching for the best one."""
