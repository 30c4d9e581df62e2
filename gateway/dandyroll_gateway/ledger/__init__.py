"""The record, and its way into and out of Redis and the archive. docs/seals.md has the design."""
