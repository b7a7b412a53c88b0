"""What the ledger must show. Each check lists its offenders, and reads none of Vidima's records."""

from collections import Counter, defaultdict, deque

from benchmarks.soak.ledger import ALLOWANCES, BUSY_SECONDS, EFFECTS
from benchmarks.soak.plan import canonical


def check(entries, orders, *, lease):
    effects, found = performed(entries), standing(entries)
    wanted = {order.number: Counter(map(canonical, order.effects)) for order in orders}
    unapproved, altered = _against_approvals(entries)
    return {
        "effects that ran twice": _repeated(effects),
        "effects with no approval": unapproved,
        "effects with other values than approved": altered,
        "keys sent again with other values": _keys_with_other_values(entries),
        "undos of nothing, or out of order": _wrong_undos(effects),
        "orders that lack an effect": [number for number in wanted if wanted[number] - found[number]],
        "orders with an effect too many": [number for number in found if found[number] - wanted.get(number, Counter())],
        "requests over a limit": over_limits(without_frozen(entries, lease)),
    }


def performed(entries):
    """The requests on which a service acted."""
    keys, effects = set(), []
    for entry in entries:
        if (kind := EFFECTS.get(entry.kind)) and not (kind.honours_key and entry.key in keys):
            keys.add(entry.key)
            effects.append(entry)
    return effects


def standing(entries):
    """By order, the effects that were not undone."""
    effects, found = performed(entries), defaultdict(Counter)
    undone = {entry.original_key for entry in effects}
    for entry in effects:
        if not (EFFECTS[entry.kind].undoes or entry.key in undone):
            found[entry.order][canonical((entry.kind, entry.values))] += 1
    return found


def over_limits(entries):
    return [(name, entry) for name, entry, count in _usage(entries) if count > ALLOWANCES[name].size]


def peaks(entries):
    """The most requests that each service saw in one window."""
    most = dict.fromkeys(ALLOWANCES, 0)
    for name, _, count in _usage(entries):
        most[name] = max(most[name], count)
    return most


def without_frozen(entries, lease):
    """A limit does not cover a process that is paused between its claim and its request, until its lease has ended."""
    pauses = defaultdict(list)
    for pause in entries:
        for pid in pause.values["pids"] if pause.kind == "pause" else ():
            pauses[pid].append(pause.at)

    def was_frozen(entry):
        was_paused = any(entry.claimed_at <= at <= entry.at for at in pauses.get(entry.pid, ()))
        return was_paused and entry.at + BUSY_SECONDS > entry.claimed_at + lease

    return [entry for entry in entries if not was_frozen(entry)]


def _usage(entries):
    """Each limited request, with the number of requests in the window that it ends."""
    windows = defaultdict(deque)
    for entry in sorted(entries, key=lambda entry: entry.at):
        for name, allowance in ALLOWANCES.items():
            if entry.kind in allowance.kinds:
                window = windows[name, entry.values.get(allowance.key)]
                window.append(entry.at)
                while window[0] <= entry.at - allowance.seconds:
                    window.popleft()
                yield name, entry, len(window)


def _repeated(effects):
    """By what was done and not by key, since a repeat could come with a new key."""
    counts = Counter((entry.order, entry.kind, entry.values.get("night")) for entry in effects)
    return [what for what, count in counts.items() if count > 1]


def _against_approvals(entries):
    approved, unapproved, altered = {}, [], []
    for entry in entries:
        if entry.kind == "approval":
            approved[entry.order] = entry.values
        elif entry.kind in EFFECTS and EFFECTS[entry.kind].needs_approval:
            if entry.order not in approved:
                unapproved.append(entry)
            elif entry.values != approved[entry.order]:
                altered.append(entry)
    return unapproved, altered


def _keys_with_other_values(entries):
    first = {}
    requests = [(entry, (entry.order, entry.kind, entry.values)) for entry in entries if entry.kind in EFFECTS]
    return [entry for entry, request in requests if first.setdefault(entry.key, request) != request]


def _wrong_undos(effects):
    """An undo names an earlier effect and has its values. A release is an order's last effect."""
    earlier, released, wrong = {}, set(), []
    for entry in effects:
        undoes = EFFECTS[entry.kind].undoes
        is_baseless = undoes and earlier.get(entry.original_key) != (entry.order, undoes, entry.values)
        if is_baseless or entry.order in released:
            wrong.append(entry)
        earlier[entry.key] = entry.order, entry.kind, entry.values
        if entry.kind == "release":
            released.add(entry.order)
    return wrong
