-- Vidima's triggers, functions and views, as installed: name, definition, whether it is enabled, and how to drop it.
SELECT tgname, pg_get_triggerdef(oid, true), tgenabled IN ('O', 'A'),
    'DROP TRIGGER IF EXISTS ' || quote_ident(tgname) || ' ON ' || tgrelid::regclass
FROM pg_trigger
WHERE tgname ~ '^vidima_' AND pg_table_is_visible(tgrelid)
UNION ALL
SELECT proname, prosrc, true, 'DROP FUNCTION ' || oid::regprocedure || ' CASCADE'
FROM pg_proc
WHERE proname ~ '^vidima_' AND pg_function_is_visible(oid)
UNION ALL
SELECT relname, '', true, 'DROP VIEW ' || oid::regclass
FROM pg_class
WHERE relkind = 'v' AND relname ~ '^vidima_' AND pg_table_is_visible(oid);
