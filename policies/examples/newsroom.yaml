# Text for the public: nothing goes out unmarked, and anyone in the newsroom can check a text.
api_keys: ["sha256:0000000000000000000000000000000000000000000000000000000000000002"]
auditor_keys: ["sha256:0000000000000000000000000000000000000000000000000000000000000003"]

# A chat repeats its earlier turns, and `all` keeps those contexts from being marked twice.
watermark: {key: newsroom-2, scheme: dual_key_gumbel, alpha: 0.5, dedup: all}
previous_keys: [newsroom-1]     # written by `dandyroll keys rotate`

unmarkable: raise_temperature
raised_temperature: 0.6
retention: 2y
caller_detections_per_minute: 10
