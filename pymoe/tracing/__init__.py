"""Seeing what a model did: its routing, and the values between its ops."""
