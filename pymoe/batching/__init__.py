"""Many replies at once: the scheduler, its jobs, and the cache of prefixes."""
