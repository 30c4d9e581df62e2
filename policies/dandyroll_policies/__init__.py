"""Config files become frozen policies; a policy and a request become a decision. No network."""
