"""Whose text is it? The detector run on the keys of a config and its ledger, from a question to a signed result."""
