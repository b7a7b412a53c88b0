-- For those of these threads that are not erased: the seq of the last event that is indexed, and of the newest.
SELECT thread.id, (SELECT coalesce(max(seq), 0) FROM vidima_audit_searchentry WHERE thread_id = thread.id), thread.seq
FROM (VALUES {rows}) AS wanted
CROSS JOIN vidima_workflow_thread AS thread
WHERE thread.id = wanted.column1 AND thread.erased_at IS NULL
