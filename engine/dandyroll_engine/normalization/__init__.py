"""Undo what copying does to a text, to get back what a model wrote. It works on plain text, and uses no key."""
