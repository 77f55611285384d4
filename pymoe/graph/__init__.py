"""A model as values and the ops between them. Nothing here computes."""
