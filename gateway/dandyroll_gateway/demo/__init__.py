"""`dandyroll demo`: the whole product on one CPU."""
