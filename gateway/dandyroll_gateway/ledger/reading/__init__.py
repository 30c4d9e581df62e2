"""Reads Redis and the archive as one ledger, checked against its seals."""
