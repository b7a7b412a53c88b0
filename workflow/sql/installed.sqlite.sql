-- Vidima's triggers and views, as installed: name, definition, whether it is enabled, and how to drop it.
SELECT name, CASE type WHEN 'trigger' THEN sql ELSE '' END, TRUE, 'DROP ' || type || ' ' || name
FROM sqlite_master
WHERE type IN ('trigger', 'view') AND name GLOB 'vidima_*';
