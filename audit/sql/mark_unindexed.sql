INSERT INTO vidima_audit_unindexed (thread_id) VALUES (%s)
