# The least that a tenant needs. The file's name is the tenant's.
# `dandyroll token --tenant minimal --name NAME` adds a token; none matches the digests in these examples.
api_keys: ["sha256:0000000000000000000000000000000000000000000000000000000000000001"]

# dual_key_gumbel, context width 4, dedup single_turn. The key is keys/minimal-1.key.
watermark: {key: minimal-1}
