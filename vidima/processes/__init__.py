"""The processes of a standalone installation, their supervisor, and the embedded broker."""
