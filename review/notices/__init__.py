"""Mail that says something waits, with a link and no content."""
