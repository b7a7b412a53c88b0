"""A run as JUnit XML, with a test for each case."""

import re
from xml.etree import ElementTree

from audit.evals.judging import Verdict
from audit.evals.reports import by_case
from audit.models import EvalRun

NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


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
    """For a run that never began, so that no report of an earlier run is read in its place."""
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
