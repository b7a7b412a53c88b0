-- One commit of a thread. It returns false, with nothing written, if the thread has changed since it was read.
-- Each `_rows` argument is a JSON array, or null. `workflow/store/sql.py` fills in the lists of columns.

CREATE FUNCTION vidima_commit(
    is_new boolean, thread_rows json, dropped text[],
    branch_rows json, step_rows json, call_rows json, delivery_rows json,
    blob_rows json, event_rows json, unsealed_rows json
) RETURNS boolean LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off AS $$
DECLARE
    latest record;
BEGIN
    SELECT {thread.values} FROM json_to_recordset(thread_rows) AS given({thread.types}) INTO latest;
    IF is_new THEN
        INSERT INTO vidima_workflow_thread ({thread.columns}) VALUES ({thread.latest_row});
    ELSE
        UPDATE vidima_workflow_thread SET ({thread.changeable}) = ROW({thread.latest})
        WHERE id = latest.id AND revision = latest.revision - 1;
        IF NOT FOUND THEN RETURN false; END IF;
    END IF;
    IF dropped IS NOT NULL THEN
        DELETE FROM vidima_workflow_branch WHERE thread_id = latest.id AND path = ANY(dropped);
    END IF;
    IF branch_rows IS NOT NULL THEN
        INSERT INTO vidima_workflow_branch ({branch.columns})
        SELECT {branch.values} FROM json_to_recordset(branch_rows) AS given({branch.types})
        ON CONFLICT ({branch.key}) DO UPDATE SET ({branch.changeable}) = ROW({branch.excluded});
    END IF;
    IF step_rows IS NOT NULL THEN
        INSERT INTO vidima_workflow_step ({step.columns})
        SELECT {step.values} FROM json_to_recordset(step_rows) AS given({step.types})
        ON CONFLICT ({step.key}) DO UPDATE SET ({step.changeable}) = ROW({step.excluded});
    END IF;
    IF call_rows IS NOT NULL THEN
        INSERT INTO vidima_workflow_call ({call.columns})
        SELECT {call.values} FROM json_to_recordset(call_rows) AS given({call.types})
        ON CONFLICT ({call.key}) DO UPDATE SET ({call.changeable}) = ROW({call.excluded});
    END IF;
    IF delivery_rows IS NOT NULL THEN
        INSERT INTO vidima_workflow_delivery ({delivery.columns})
        SELECT {delivery.values} FROM json_to_recordset(delivery_rows) AS given({delivery.types})
        ON CONFLICT ({delivery.key}) DO UPDATE SET ({delivery.changeable}) = ROW({delivery.excluded});
    END IF;
    IF blob_rows IS NOT NULL THEN
        INSERT INTO vidima_workflow_blob ({blob.columns})
        SELECT {blob.values} FROM json_to_recordset(blob_rows) AS given({blob.types});
    END IF;
    IF event_rows IS NOT NULL THEN
        INSERT INTO vidima_workflow_event ({event.columns})
        SELECT {event.values} FROM json_to_recordset(event_rows) AS given({event.types});
    END IF;
    IF unsealed_rows IS NOT NULL THEN
        INSERT INTO vidima_workflow_unsealed ({unsealed.columns})
        SELECT {unsealed.values} FROM json_to_recordset(unsealed_rows) AS given({unsealed.types});
    END IF;
    RETURN true;
END $$;
