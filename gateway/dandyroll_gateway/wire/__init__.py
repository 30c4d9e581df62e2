"""Bytes in, bytes and tokens out. No I/O."""
