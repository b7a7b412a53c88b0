from django.db import models


class CacheEntry(models.Model):
    """The table of Django's database cache, in which all web processes count failed sign-ins together.

    A model, so that a migration makes it and nobody has to remember `createcachetable`.
    """

    cache_key = models.CharField(primary_key=True, max_length=255)
    value = models.TextField()
    expires = models.DateTimeField(db_index=True)

    class Meta:
        db_table = "vidima_cache"
