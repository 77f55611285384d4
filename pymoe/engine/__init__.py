"""Running a graph: programs, caches, schedules and sampling."""
