"""The watermark: its draw, its tests and its entropy. Knows nothing of tenants or Redis."""
