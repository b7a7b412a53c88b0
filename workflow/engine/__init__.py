"""The rules, bound to the database and to Celery."""
