"""The table at the end of the GPU tests."""

from collections import defaultdict

import environment


def pytest_terminal_summary(terminalreporter):
    rows = defaultdict(list)
    for outcome in ("passed", "failed", "error", "skipped"):
        for report in terminalreporter.stats.get(outcome, ()):
            if "gpu" in getattr(report, "keywords", ()):
                test, _, case = report.nodeid.partition("::test_")[2].partition("[")
                rows[test.replace("_", " ")].append((outcome, case[:-1], report.duration))
    if rows:
        terminalreporter.write(f"\n{environment.description()}\n\n| Check | Result | Seconds |\n|---|---|---|\n")
    for test, cases in sorted(rows.items()):
        others = [f"{outcome} {case}".strip() for outcome, case, _ in cases if outcome != "passed"]
        result = f"{len(cases) - len(others)} of {len(cases)} pass; {', '.join(others)}"
        result = result if others else f"all {len(cases)} pass" if len(cases) > 1 else "passes"
        terminalreporter.write_line(f"| {test} | {result} | {sum(seconds for _, _, seconds in cases):.0f} |")
