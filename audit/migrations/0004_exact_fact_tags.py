from django.db import migrations

# Their tags were made from numbers that were rounded to 28 digits, and had lost their leading zeros.
MARK_THREADS_WITH_FACTS = """
INSERT INTO vidima_audit_unindexed (thread_id)
SELECT DISTINCT thread_id FROM vidima_audit_threadtag WHERE SUBSTR(tag, 1, 5) = 'fact:'
"""


class Migration(migrations.Migration):
    dependencies = [("vidima_audit", "0003_search")]
    operations = [migrations.RunSQL(MARK_THREADS_WITH_FACTS, migrations.RunSQL.noop)]
