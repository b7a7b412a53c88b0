-- The phase is written out, because a partial index serves only a query that repeats its condition.
SELECT thread_id, path, due_at, step, priority FROM vidima_workflow_branch branch
WHERE phase = 'ready' AND queue = %s AND priority = %s AND due_at <= %s AND (
    NOT EXISTS (SELECT 1 FROM vidima_workflow_pause)
    OR (SELECT flow FROM vidima_workflow_thread WHERE id = branch.thread_id) NOT IN (SELECT flow FROM vidima_workflow_pause)
)
ORDER BY due_at LIMIT %s
