-- History is append-only. A thread's events and decisions may be deleted once it has expired, and so has a tombstone.

CREATE TRIGGER vidima_workflow_event_update BEFORE UPDATE ON vidima_workflow_event
BEGIN SELECT RAISE(ABORT, 'vidima_workflow_event is append-only'); END;

CREATE TRIGGER vidima_workflow_event_delete BEFORE DELETE ON vidima_workflow_event
WHEN NOT EXISTS (SELECT 1 FROM vidima_audit_tombstone WHERE chain = OLD.chain)
BEGIN SELECT RAISE(ABORT, 'vidima_workflow_event is append-only'); END;

CREATE TRIGGER vidima_review_decision_update BEFORE UPDATE ON vidima_review_decision
BEGIN SELECT RAISE(ABORT, 'vidima_review_decision is append-only'); END;

CREATE TRIGGER vidima_review_decision_delete BEFORE DELETE ON vidima_review_decision
WHEN NOT EXISTS (
    SELECT 1 FROM vidima_review_reviewrequest request JOIN vidima_audit_tombstone ON chain = request.thread_id
    WHERE request.id = OLD.request_id
)
BEGIN SELECT RAISE(ABORT, 'vidima_review_decision is append-only'); END;

CREATE TRIGGER vidima_audit_leaf_update BEFORE UPDATE ON vidima_audit_leaf
BEGIN SELECT RAISE(ABORT, 'vidima_audit_leaf is append-only'); END;

CREATE TRIGGER vidima_audit_leaf_delete BEFORE DELETE ON vidima_audit_leaf
BEGIN SELECT RAISE(ABORT, 'vidima_audit_leaf is append-only'); END;

CREATE TRIGGER vidima_audit_tombstone_update BEFORE UPDATE ON vidima_audit_tombstone
BEGIN SELECT RAISE(ABORT, 'vidima_audit_tombstone is append-only'); END;

CREATE TRIGGER vidima_audit_tombstone_delete BEFORE DELETE ON vidima_audit_tombstone
BEGIN SELECT RAISE(ABORT, 'vidima_audit_tombstone is append-only'); END;
