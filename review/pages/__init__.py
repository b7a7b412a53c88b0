"""The desk: each view parses a request and calls one action."""
