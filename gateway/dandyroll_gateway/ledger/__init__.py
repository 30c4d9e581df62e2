"""The record, and its way into and out of Redis and the archive. docs/seals.md has the design.

What is stored      record, record_json, causes, seals, checkpoint, signing
Where               store, connection, embedded, archive, parquet, witness, fingerprints, key_history
The way in          writer > spool, spool_file > courier
The way out         reader > reading > book > scan, page; with selection and checker
Deletion            sweep, once `audit.revision` has made the next checkpoint
"""
