"""Where a model's experts live: in the mapped file, on the disk, or on several machines."""
