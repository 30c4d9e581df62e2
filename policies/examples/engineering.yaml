# Mixed use, with a policy for each model and limits on the whole.
api_keys:                         # records and reports keep a token's name
  - {name: ide, digest: "sha256:0000000000000000000000000000000000000000000000000000000000000004"}
  - {name: ci, digest: "sha256:0000000000000000000000000000000000000000000000000000000000000005"}

watermark: {key: engineering-1}
allowed_models: [chat, coder, classifier]

# An override inherits whatever it does not set.
models:
  coder:
    watermark: {scheme: gumbel}   # code has little entropy, and one key makes the most of it
    unmarkable: near_ties         # mark temperature 0 among the tokens that are nearly as likely as the best
    unmarkable_below: 0.4         # and low temperatures too
    allow_opt_out: true           # a caller may send "watermarking": false
  classifier:
    watermark: off

served_match: true                # for output that is too predictable for any watermark
retention: 30d
stream_interval: 4                # tokens a chunk: less work for vLLM and the gateway
limits: {requests_per_minute: 600, tokens_per_minute: 1000000, concurrent_requests: 64}
