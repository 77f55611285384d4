"""The one loop: a request goes in, the scheduler steps, and events come out."""
