"""JSON bodies, server-sent events, and the tokens in a reply. No I/O."""
