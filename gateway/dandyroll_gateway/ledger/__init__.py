"""Records and their seals: written, stored, read and maintained. docs/seals.md has the design."""
