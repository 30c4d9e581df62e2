"""Detection over many inputs: files, buckets and git histories, on one machine or on a Ray cluster."""
