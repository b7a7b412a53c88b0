-- Each budget of a thread or of one above it, outermost first, with what the other threads under it spent and reserved.
-- It is one statement, so a call that is settled meanwhile is counted once.

WITH RECURSIVE above (id, parent_id) AS (
    SELECT id, parent_id FROM vidima_workflow_thread WHERE id = %s
    UNION
    SELECT thread.id, thread.parent_id FROM above JOIN vidima_workflow_thread thread ON thread.id = above.parent_id
), below (owner, id) AS (
    SELECT id, id FROM above JOIN vidima_workflow_thread thread USING (id)
    WHERE COALESCE(budget_nanos, budget_tokens, budget_tool_calls) IS NOT NULL
    UNION
    SELECT owner, thread.id FROM below JOIN vidima_workflow_thread thread ON thread.parent_id = below.id
), used (owner, nanos, tokens, tool_calls, reserved_nanos, reserved_tokens, reserved_tool_calls) AS (
    SELECT owner, cost_nanos, input_tokens + output_tokens, tool_calls, 0, 0, 0
    FROM below JOIN vidima_workflow_thread thread USING (id) WHERE id <> %s
    UNION ALL
    SELECT owner, 0, 0, 0, COALESCE(reserved_nanos, 0), reserved_tokens, CASE kind WHEN 'tool' THEN 1 ELSE 0 END
    FROM below JOIN vidima_workflow_call ON thread_id = below.id WHERE status = 'running' AND below.id <> %s
    UNION ALL
    SELECT owner, 0, 0, 0, 0, 0, 0 FROM below WHERE owner = id
)
SELECT owner, budget_nanos, budget_tokens, budget_tool_calls, SUM(nanos), SUM(tokens), SUM(used.tool_calls),
    SUM(reserved_nanos), SUM(reserved_tokens), SUM(reserved_tool_calls)
FROM used JOIN vidima_workflow_thread thread ON thread.id = owner
GROUP BY owner, depth, budget_nanos, budget_tokens, budget_tool_calls ORDER BY depth
