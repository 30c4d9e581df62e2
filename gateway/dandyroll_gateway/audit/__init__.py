"""The audit: from a ledger's records to reports, lists and bundles. `service` has the entry points.

A `query` selects records. `gather` adds them up, and `build`, `inference` and `advice` make the `report` of the sums.
`render`, `html` and `charts` show it, in the sentences of `words`. `listing` and `bundle` give the records themselves.
"""
