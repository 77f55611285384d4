"""Deciding each matrix's share, layout and home, and moving it there. pymoe/engine/store.py records the result."""
