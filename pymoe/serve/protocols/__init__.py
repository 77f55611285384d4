"""The protocols, a module each: from a body to a request, and from events to the shapes that its clients read."""
