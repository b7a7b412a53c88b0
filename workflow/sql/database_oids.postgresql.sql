-- The present ids of this database and of one of its tables, and the ids that were stored earlier.
SELECT oid || '/' || 'vidima_workflow_databaseoids'::regclass::oid, (SELECT value FROM vidima_workflow_databaseoids)
FROM pg_database
WHERE datname = current_database()
