"""What copying does to a text, and how to get back what a model wrote. Plain text in, plain text out, and no key."""
