"""Conversations: from messages to a prompt, and from a reply's text to its reasoning, content and calls."""
