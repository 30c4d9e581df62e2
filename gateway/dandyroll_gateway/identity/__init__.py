"""Who is calling: a bearer token in, a caller out."""
