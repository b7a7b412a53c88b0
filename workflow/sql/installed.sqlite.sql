-- Vidima's triggers, as the database has them: name, definition, whether it is enabled, and how to drop it.
SELECT name, sql, TRUE, 'DROP TRIGGER ' || name
FROM sqlite_master
WHERE type = 'trigger' AND name GLOB 'vidima_*';
