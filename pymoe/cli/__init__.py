"""The `pymoe` command: one module for each of its commands."""
