"""`dandyroll compare`: what each policy gains and costs, on the operator's own prompts and backend."""
