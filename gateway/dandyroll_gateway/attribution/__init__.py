"""Detection for a config folder: what was served, served match and signed results."""
