"""Mixture-of-Experts language models on a CPU, with control of the routing."""
