"""Running a graph: programs, caches, steps and sampling."""
