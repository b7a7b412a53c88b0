"""How long threads are kept: legal holds, erasure of content, and expiry of metadata."""
