"""The vLLM servers behind the gateway: what each can do, found by probing it, and which one gets a request."""
