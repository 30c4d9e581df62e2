"""Routes, authentication, backends and the relay."""
