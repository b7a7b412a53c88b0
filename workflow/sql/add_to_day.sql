-- Add to a flow's totals for one day.
INSERT INTO vidima_workflow_day (flow, day, spent_nanos, reserved_nanos) VALUES (%s, %s, %s, %s)
ON CONFLICT (flow, day) DO UPDATE SET
    spent_nanos = vidima_workflow_day.spent_nanos + excluded.spent_nanos,
    reserved_nanos = vidima_workflow_day.reserved_nanos + excluded.reserved_nanos
