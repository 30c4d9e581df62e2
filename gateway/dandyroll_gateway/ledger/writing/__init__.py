"""A record's way from a worker, through the spool, to Redis and into a seal."""
