-- The limits that have no room for a ticket. Where definitions of a limit differ, the smallest in use applies.
-- One permit is kept for the first in line once it is overdue, or a waiter that needs two busy limits might never
-- find room in both. The parameter is the time before which a waiter is overdue.
SELECT need.name FROM vidima_workflow_permit need
WHERE need.ticket = {ticket} AND (
    SELECT COALESCE(MIN(CASE WHEN held.size < need.size THEN held.size END), need.size) - COUNT(*)
    FROM vidima_workflow_permit held WHERE held.counter = need.counter AND held.free_at IS NOT NULL
) <= COALESCE((
    SELECT CASE WHEN head.since < %s AND head.turn < need.turn THEN 1 ELSE 0 END
    FROM vidima_workflow_permit head WHERE head.counter = need.counter AND head.free_at IS NULL
    ORDER BY head.turn LIMIT 1
), 0)
