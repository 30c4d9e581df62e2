"""The ledger's background work: checkpoints, cached totals, archiving and expiry."""
