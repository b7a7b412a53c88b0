"""One thread: what happened in it, why it cost what it did, and how it differs from another."""
