"""Effects whose outcome is unknown, and the pages on which admins settle them."""
