"""The entropy audit: records in, one report out, in four formats."""
