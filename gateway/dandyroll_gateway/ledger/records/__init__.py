"""What a record holds, how it is encoded, and how records are filtered and added up. No I/O."""
