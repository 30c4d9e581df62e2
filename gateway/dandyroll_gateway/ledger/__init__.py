"""The record, and its way into and out of Redis."""
