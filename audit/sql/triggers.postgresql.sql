-- History is append-only. A thread's events and decisions may be deleted once it has expired, and so has a tombstone.
-- Triggers are spelled as `pg_get_triggerdef` spells them, since that is what they are compared with.

CREATE FUNCTION vidima_workflow_event_guard() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF TG_OP = 'DELETE' THEN
        IF EXISTS (SELECT 1 FROM vidima_audit_tombstone WHERE chain = OLD.chain) THEN RETURN OLD; END IF;
    END IF;
    RAISE integrity_constraint_violation USING MESSAGE = 'vidima_workflow_event is append-only';
END $$;

CREATE TRIGGER vidima_workflow_event_rows BEFORE DELETE OR UPDATE ON vidima_workflow_event
FOR EACH ROW EXECUTE FUNCTION vidima_workflow_event_guard();

CREATE TRIGGER vidima_workflow_event_truncate BEFORE TRUNCATE ON vidima_workflow_event
FOR EACH STATEMENT EXECUTE FUNCTION vidima_workflow_event_guard();

CREATE FUNCTION vidima_review_decision_guard() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF TG_OP = 'DELETE' THEN
        IF EXISTS (
            SELECT 1 FROM vidima_review_reviewrequest request JOIN vidima_audit_tombstone ON chain = request.thread_id
            WHERE request.id = OLD.request_id
        ) THEN RETURN OLD; END IF;
    END IF;
    RAISE integrity_constraint_violation USING MESSAGE = 'vidima_review_decision is append-only';
END $$;

CREATE TRIGGER vidima_review_decision_rows BEFORE DELETE OR UPDATE ON vidima_review_decision
FOR EACH ROW EXECUTE FUNCTION vidima_review_decision_guard();

CREATE TRIGGER vidima_review_decision_truncate BEFORE TRUNCATE ON vidima_review_decision
FOR EACH STATEMENT EXECUTE FUNCTION vidima_review_decision_guard();

CREATE FUNCTION vidima_audit_leaf_guard() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE integrity_constraint_violation USING MESSAGE = 'vidima_audit_leaf is append-only';
END $$;

CREATE TRIGGER vidima_audit_leaf_rows BEFORE DELETE OR UPDATE ON vidima_audit_leaf
FOR EACH ROW EXECUTE FUNCTION vidima_audit_leaf_guard();

CREATE TRIGGER vidima_audit_leaf_truncate BEFORE TRUNCATE ON vidima_audit_leaf
FOR EACH STATEMENT EXECUTE FUNCTION vidima_audit_leaf_guard();

CREATE FUNCTION vidima_audit_tombstone_guard() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE integrity_constraint_violation USING MESSAGE = 'vidima_audit_tombstone is append-only';
END $$;

CREATE TRIGGER vidima_audit_tombstone_rows BEFORE DELETE OR UPDATE ON vidima_audit_tombstone
FOR EACH ROW EXECUTE FUNCTION vidima_audit_tombstone_guard();

CREATE TRIGGER vidima_audit_tombstone_truncate BEFORE TRUNCATE ON vidima_audit_tombstone
FOR EACH STATEMENT EXECUTE FUNCTION vidima_audit_tombstone_guard();
