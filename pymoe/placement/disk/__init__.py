"""Models larger than memory: experts that stream from the disk."""
