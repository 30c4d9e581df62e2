"""What is kept in Redis and in the archive, and under which keys."""
