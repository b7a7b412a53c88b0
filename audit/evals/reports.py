"""Reports on eval runs: results by case, a comparison of two runs, and JUnit XML."""

import re
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple
from xml.etree import ElementTree

from django.utils.safestring import SafeString

from audit.evals.checks import STAND_IN, Details, Finding, Verdict
from audit.models import EvalResult, EvalRun, PassRate
from audit.replay import exactly
from review.evidence import differences
from workflow.caching import cached_property
from workflow.definition.stored_json import labelled
from workflow.money import from_nanos

CHANGES = ("broke", "fixed", "changed", "unpaired", "unknown", "same")
BROKE, FIXED, CHANGED, UNPAIRED, UNKNOWN, SAME = CHANGES
NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


class Outcome(NamedTuple):
    """The result of one repeat."""

    summary: dict[str, Any]  # its verdict, status and path, which erasure keeps
    details: Details | None

    def content(self, *, whole: bool) -> dict[str, Any]:
        if self.details is None:
            return {}
        faults = {each.check: each.verdict for each in self.details.findings if each.verdict != Verdict.PASSED}
        return {**((self.details.outputs or {}) if whole else self.details.drafts), "failed checks": faults}


@dataclass(frozen=True)
class CaseReport:
    """One case in one run, over its repeats."""

    name: str
    results: list[EvalResult]

    @cached_property
    def rate(self) -> PassRate:
        return PassRate(sum(result.verdict == Verdict.PASSED for result in self.results), len(self.results))

    @cached_property
    def worst(self) -> EvalResult:
        """The repeat with the worst verdict, which reports show for the case."""
        return max(self.results, key=lambda result: list(Verdict).index(Verdict(result.verdict)))

    @cached_property
    def details(self) -> Details | None:
        """None once erased."""
        return None if self.worst.details is None else Details.model_validate(self.worst.details)

    @cached_property
    def outcomes(self) -> list[Outcome]:
        return [
            Outcome(
                {name: getattr(result, name) for name in ("verdict", "status", "stopped_at", "path")},
                None if result.details is None else Details.model_validate(result.details),
            )
            for result in self.results
        ]

    @property
    def faults(self) -> list[Finding]:
        return [each for each in self.details.findings if each.verdict != Verdict.PASSED] if self.details else []

    @cached_property
    def usd(self) -> Decimal | None:
        """The mean of its repeats. None if that of any repeat which ran is unknown."""
        if any(result.status and result.cost_nanos is None for result in self.results):
            return None
        costs = [result.cost_nanos for result in self.results if result.cost_nanos is not None]
        return from_nanos(sum(costs) // len(costs)) if costs else None


@dataclass(frozen=True)
class Pair:
    name: str
    before: CaseReport | None
    after: CaseReport | None

    @cached_property
    def change(self) -> str:
        if self.before is None or self.after is None:
            return UNPAIRED
        if self.before.rate.share != self.after.rate.share:
            return BROKE if self.after.rate.share < self.before.rate.share else FIXED
        return CHANGED if self._differing else SAME if self.is_complete else UNKNOWN

    @property
    def is_complete(self) -> bool:
        """False where a result was erased, did not run, or was stored without its outputs."""
        return all(each.details and each.details.outputs is not None for each in self._outcomes)

    @cached_property
    def differences(self) -> list[tuple[str, SafeString]]:
        """The location and HTML of each difference between two repeats that differ."""
        if self._differing is None:
            return []
        was, now = ({name: labelled(value) for name, value in content.items()} for _, content in self._differing)
        return list(differences(was, now, ""))

    @property
    def _outcomes(self) -> list[Outcome]:
        return [each for side in (self.before, self.after) if side for each in side.outcomes]

    @cached_property
    def _differing(self) -> tuple[tuple[dict[str, Any], dict[str, Any]], ...] | None:
        """The summary and content of a repeat from each run, one of which has no match in the other run."""
        if self.before is None or self.after is None:
            return None
        whole, has_content = self.is_complete, all(each.details for each in self._outcomes)
        was, now = (
            {
                exactly(seen): seen
                for seen in ((each.summary, each.content(whole=whole) if has_content else {}) for each in side.outcomes)
            }
            for side in (self.before, self.after)
        )
        if was.keys() == now.keys():
            return None
        return tuple(
            next((ours[key] for key in ours if key not in theirs), next(iter(ours.values())))
            for ours, theirs in ((was, now), (now, was))
        )

    @property
    def path_differs(self) -> bool:
        paths = [side.worst.path for side in (self.before, self.after) if side and side.worst.path]
        return len(paths) == 2 and paths[0] != paths[1]

    @property
    def faulty(self) -> CaseReport | None:
        """The side whose findings explain the change."""
        return self.before if self.change == FIXED else self.after or self.before

    @property
    def may_be_chance(self) -> bool:
        """True if the pass rates differ, but their confidence intervals overlap."""
        if self.before is None or self.after is None or self.change not in (BROKE, FIXED):
            return False
        low, high = sorted((self.before.rate, self.after.rate), key=lambda rate: rate.share)
        return (low.share, high.share) != (0, 1) and low.interval[1] >= high.interval[0]

    @property
    def case_differs(self) -> bool:
        digests = {side.details.case_digest for side in (self.before, self.after) if side and side.details}
        return len(digests - {""}) > 1


def by_case(run: EvalRun, *, with_details: bool = True) -> dict[str, CaseReport]:
    """Without `with_details`, details are loaded on first use."""
    reports: dict[str, CaseReport] = {}
    results = run.results.order_by("id")
    for result in results if with_details else results.defer("details"):
        reports.setdefault(result.name, CaseReport(result.name, [])).results.append(result)
    return reports


@dataclass(frozen=True)
class Comparison:
    before: EvalRun
    after: EvalRun

    @cached_property
    def pairs(self) -> list[Pair]:
        before, after = (by_case(run) for run in (self.before, self.after))
        pairs = (Pair(name, before.get(name), after.get(name)) for name in before | after)
        return sorted(pairs, key=lambda pair: CHANGES.index(pair.change))

    @property
    def counts(self) -> dict[str, int]:
        counted = Counter(pair.change for pair in self.pairs)
        return {change: counted[change] for change in CHANGES}

    @property
    def versions(self) -> list[tuple[str, str | None, str | None]]:
        """The versions that differ between the runs."""
        was, now = self.before.versions, self.after.versions
        return [(name, was.get(name), now.get(name)) for name in sorted(was | now) if was.get(name) != now.get(name)]

    @property
    def has_stand_in(self) -> bool:
        return any(STAND_IN in version for run in (self.before, self.after) for version in run.versions.values())

    @property
    def cost_change(self) -> str:
        was, now = self.costs
        return f"{now / was - 1:+.0%}" if was and now is not None and now != was else ""

    @cached_property
    def costs(self) -> tuple[Decimal | None, Decimal | None]:
        """Totals over the cases with a known cost in both runs, so that a skipped case does not count as a saving."""
        sides = ((pair.before.usd, pair.after.usd) for pair in self.pairs if pair.before and pair.after)
        known = [(was, now) for was, now in sides if was is not None and now is not None]
        if not known:
            return None, None
        return sum((was for was, _ in known), Decimal(0)), sum((now for _, now in known), Decimal(0))


def junit_of(run: EvalRun) -> bytes:
    suite = ElementTree.Element("testsuite", name=f"vidima.{run.flow}", timestamp=f"{run.started_at:%Y-%m-%dT%H:%M:%S}")
    properties = ElementTree.SubElement(suite, "properties")
    for name, version in run.versions.items():
        ElementTree.SubElement(properties, "property", name=name, value=version)
    for report in by_case(run).values():
        test = ElementTree.SubElement(suite, "testcase", classname=run.flow, name=report.name)
        rate = report.rate
        faults = list(map(str, report.faults)) or ["its content was erased"]
        if report.worst.verdict != Verdict.PASSED:
            tag = "error" if report.worst.verdict == Verdict.ERROR else "failure"
            ElementTree.SubElement(test, tag, message=faults[0]).text = "\n".join(faults)
        summary = f"{rate.passed} of {rate.total} passed (95% interval {rate.range}). {' > '.join(report.worst.path)}"
        ElementTree.SubElement(test, "system-out").text = summary
    if run.problem:
        _add_error(suite, run.flow, run.problem)
    return _document(suite)


def junit_of_refusal(flow: str, why: str) -> bytes:
    """A report for a run that was refused, so that CI does not read an earlier run's file."""
    suite = ElementTree.Element("testsuite", name=f"vidima.{flow}")
    _add_error(suite, flow, why)
    return _document(suite)


def _add_error(suite: ElementTree.Element, flow: str, why: str) -> None:
    ElementTree.SubElement(
        ElementTree.SubElement(suite, "testcase", classname=flow, name="the run"), "error", message=why
    )


def _document(suite: ElementTree.Element) -> bytes:
    for count, path in (("tests", "testcase"), ("failures", "testcase/failure"), ("errors", "testcase/error")):
        suite.set(count, str(len(suite.findall(path))))
    suites = ElementTree.Element("testsuites")
    suites.append(suite)
    ElementTree.indent(suites)
    text = ElementTree.tostring(suites, encoding="unicode", xml_declaration=True)
    return NOT_XML.sub(lambda found: ascii(found[0])[1:-1], text).encode()
