-- The ids of a thread's children, of their children, and so on.

WITH RECURSIVE below (id) AS (
    SELECT id FROM vidima_workflow_thread WHERE parent_id = %s
    UNION
    SELECT thread.id FROM below JOIN vidima_workflow_thread thread ON thread.parent_id = below.id
)
SELECT id FROM below
