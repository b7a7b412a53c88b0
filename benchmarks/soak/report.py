"""The report, in three parts: what the seed fixes, what depends on timing, and the checks."""

import hashlib
from collections import Counter
from typing import NamedTuple

from benchmarks.soak import checks
from benchmarks.soak.ledger import ALLOWANCES, EFFECTS
from benchmarks.soak.plan import CASES, FAULTS, canonical

OFFENDERS_SHOWN = 5


class Report(NamedTuple):
    fixed: dict
    timed: dict
    checks: dict

    @property
    def has_passed(self):
        return not any(self.checks.values())

    def __str__(self):
        lines = ["Fixed by the seed", *map(_line, self.fixed.items())]
        lines += ["", "Depends on timing", *map(_line, self.timed.items()), "", "Checks, each of which must be 0"]
        for name, offenders in self.checks.items():
            lines += [_line((name, len(offenders))), *(f"{'':20}{each}" for each in offenders[:OFFENDERS_SHOWN])]
        return "\n".join(lines)


def fixed_part(orders, faults, endings, entries):
    """From what was seen to happen, and not from the plan alone, so equal digests show equal results."""
    standing = checks.standing(entries)
    results = [(order, endings.get(order.number), sorted(standing[order.number].elements())) for order in orders]
    flows, kinds = Counter(order.flow for order in orders), Counter(fault.kind for fault in faults)
    decisions = Counter(order.decision for order in orders if order.decision != "none")
    return {
        "threads": len(orders),
        **{f"  of the flow {flow}": flows[flow] for flow in CASES},
        **{f"  to {decision}": count for decision, count in sorted(decisions.items())},
        "  handled through the web process": sum(order.by_web for order in orders),
        **{f"  {ending}": count for ending, count in sorted(Counter(str(each[1]) for each in results).items())},
        "effects that stand": sum(len(each[2]) for each in results),
        "faults": len(faults),
        **{f"  {kind}": kinds[kind] for kind in FAULTS if kinds[kind]},
        "digest": hashlib.sha256(canonical([results, faults]).encode()).hexdigest()[:16],
    }


def ledger_figures(entries, lease):
    performed, covered = checks.performed(entries), checks.without_frozen(entries, lease)
    most = checks.peaks(covered)
    return {
        "effects undone": sum(bool(entry.original_key) for entry in performed),
        "repeats that a service ignored by their key": sum(each.kind in EFFECTS for each in entries) - len(performed),
        "model calls": sum(entry.kind == "ask" for entry in entries),
        **{f"most uses of the limit {name}, of {ALLOWANCES[name].size}": most[name] for name in ALLOWANCES},
        "requests from a process that was paused past its lease": len(entries) - len(covered),
        "requests over a limit because of those": len(checks.over_limits(entries)) - len(checks.over_limits(covered)),
    }


def _line(item):
    name, value = item
    return f"{value:>16{',' if isinstance(value, int) else ''}}  {name}"
