from django.db import models


class Unscrubbed(models.Model):
    """Marks a deletion whose bytes may still lie in SQLite's files, so that a crash cannot leave them there."""
