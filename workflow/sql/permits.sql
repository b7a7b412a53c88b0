-- The statements of `workflow/store/limits.py`, which runs those that write under the limits' lock.

-- name: insert
INSERT INTO vidima_workflow_permit
    (counter, name, size, seconds, status, ticket, holder, is_spare, thread_id, path, place, since, turn)
VALUES {rows} RETURNING 1;

-- name: withdraw
-- What was offered to a ticket, or taken in advance for its holder.
DELETE FROM vidima_workflow_permit
WHERE ticket = %s AND status IN ('waiting', 'offered') OR holder = %s AND is_spare AND counter IN ({counters})
RETURNING 1;

-- name: take
UPDATE vidima_workflow_permit SET status = 'taken', free_at = seconds + %s
WHERE ticket = %s AND status IN ('waiting', 'offered') RETURNING 1;

-- name: end_rates
-- A rate's permit stays in use for its `seconds` after the job.
UPDATE vidima_workflow_permit SET status = 'ended', free_at = seconds + %s
WHERE {which} AND status = 'taken' AND seconds > 0 RETURNING 1;

-- name: free
DELETE FROM vidima_workflow_permit WHERE {which} RETURNING counter, status;

-- name: next_expiry
SELECT MIN(free_at) FROM vidima_workflow_permit WHERE free_at IS NOT NULL AND {which};

-- name: offer
UPDATE vidima_workflow_permit SET status = 'offered', free_at = %s
WHERE ticket = %s AND status = 'waiting' RETURNING thread_id, path;

-- name: make_due
-- This needs no lock on the thread: like a lease's renewal, it changes one column, on a condition.
UPDATE vidima_workflow_branch SET due_at = %s
WHERE thread_id = %s AND path = %s AND phase = 'ready' AND due_at IS NULL RETURNING queue, priority;

-- name: full_limits
-- The limits that have no room for a ticket. Where definitions of a limit differ, the smallest in use applies.
-- One permit is kept for the first in line once it is overdue, or a waiter that needs two busy limits might never
-- find room in both. It is not kept from a job that holds a permit, for which that waiter may be waiting.
-- The parameter is the time before which a waiter is overdue.
SELECT need.name FROM vidima_workflow_permit need
WHERE need.ticket = {ticket} AND (
    SELECT COALESCE(MIN(CASE WHEN held.size < need.size THEN held.size END), need.size) - COUNT(*)
    FROM vidima_workflow_permit held WHERE held.counter = need.counter AND held.free_at IS NOT NULL
) <= COALESCE((
    SELECT CASE WHEN head.since < %s AND head.turn < need.turn AND NOT EXISTS (
        SELECT 1 FROM vidima_workflow_permit own WHERE own.holder = need.holder AND own.status = 'taken'
    ) THEN 1 ELSE 0 END
    FROM vidima_workflow_permit head WHERE head.counter = need.counter AND head.free_at IS NULL
    ORDER BY head.turn LIMIT 1
), 0);

-- name: next_waiter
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
ORDER BY waiter.turn LIMIT 1;
