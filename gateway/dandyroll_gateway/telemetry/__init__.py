"""Logs, metrics and traces. None of them is ever given a key, a token or a user's text."""
