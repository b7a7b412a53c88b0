-- The first waiter in a line that has room in all of its limits, and whose branch can go on.
-- A branch that is locked is left for the sweeper, so that nobody waits for it while holding the limits' lock.
SELECT waiter.ticket FROM vidima_workflow_permit waiter
WHERE {line} AND waiter.free_at IS NULL
AND EXISTS (
    SELECT 1 FROM vidima_workflow_branch branch
    WHERE branch.thread_id = waiter.thread_id AND branch.path = waiter.path AND branch.place = waiter.place
    AND branch.phase IN ('ready', 'running') {skip_locked}
)
AND NOT EXISTS (
{full_limits}
)
ORDER BY waiter.turn LIMIT 1
