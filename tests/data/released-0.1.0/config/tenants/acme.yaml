# Digests of bearer tokens; `dandyroll token` makes another.
api_keys: ["sha256:eedec3268a5e54dbbd324571fcc2cef8dd7f2e26b747f6188561d40d138a7d7c"]
auditor_keys: ["sha256:347e0de15c6ac9de61a13e9627577bd2d06cb173cf74a2af719bbe7addcdf314"]   # may see scores, reports and the detector

# With a single key (scheme: gumbel), one prompt gives much the same text every time.
watermark: {key: acme-1, scheme: dual_key_gumbel, context_width: 4, dedup: single_turn}

# Temperature 0, top_k 1 and beam search leave no room for a mark.
unmarkable: warn        # or reject, or raise_temperature
allow_opt_out: false
retention: 100y
served_match: true
