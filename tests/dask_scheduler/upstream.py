"""Runs the installed Dask's own tests on runnext, and fails if one passes only on Dask's scheduler.

As a pytest plugin, it takes the place of Dask's local schedulers and counts their calls.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import dask
import dask.base
import dask.threaded

FULL = [
    "array/tests",
    "bag/tests",
    "diagnostics/tests",
    *(f"tests/test_{name}.py" for name in ("cache", "callbacks", "delayed", "threaded")),
]
QUICK = ["array/tests/test_overlap.py", *FULL[2:]]
# The tests of what is particular to Dask's own schedulers.
INTERNAL = {
    # It looks for files that the processes of `pool` leave behind.
    "bag/tests/test_bag.py::test_temporary_directory",
}
MARKS = "not slow and not network and not gpu and not array_expr"

_record = {"calls": 0, "outcomes": {}}


def pytest_configure(config):
    # One test sends itself Ctrl-C, which a process that is started in the background ignores.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if os.environ["DASK_CHECK_SCHEDULER"] != "runnext":
        return
    import runnext.dask

    def get(*arguments, **options):
        _record["calls"] += 1
        return runnext.dask.get(*arguments, **options)

    # `assert_eq` asks for "sync", and some tests import the threaded `get` by name.
    for name in ("sync", "synchronous", "single-threaded", "threads", "threading"):
        dask.base.named_schedulers[name] = get
    dask.threaded.get = get
    dask.config.set(scheduler=get)


def pytest_runtest_logreport(report):
    if report.failed or (report.when == "call" and report.passed):
        _record["outcomes"][report.nodeid] = report.outcome


def pytest_sessionfinish():
    Path(os.environ["DASK_CHECK_RECORD"]).write_text(json.dumps(_record))


def run(scheduler, targets):
    root = Path(dask.__file__).parent
    with tempfile.TemporaryDirectory() as folder:
        record, config = Path(folder, "record.json"), Path(folder, "pytest.ini")
        config.write_text("[pytest]\ntimeout = 300\n")
        path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")]))
        variables = {"DASK_CHECK_SCHEDULER": scheduler, "DASK_CHECK_RECORD": str(record)}
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--disable-warnings"]
        command += ["-p", "upstream", "-p", "no:cacheprovider", "-c", config, f"--rootdir={root}"]
        command += ["-m", MARKS, "--continue-on-collection-errors"]
        command += [f"{root}{os.sep}{target}" for target in targets]
        subprocess.run(command, cwd=folder, env={**os.environ, **variables, "PYTHONPATH": path})
        return json.loads(record.read_text())


def with_outcome(outcome, record):
    return [test for test, found in record["outcomes"].items() if found == outcome]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    ours = run("runnext", QUICK if parser.parse_args().quick else FULL)
    passed, failed = with_outcome("passed", ours), with_outcome("failed", ours)
    suspects = [test for test in failed if test.partition("[")[0] not in INTERNAL]
    stock_failures = with_outcome("failed", run("stock", suspects)) if suspects else []
    faults = [test for test in suspects if test not in stock_failures]
    print(
        f"Dask {dask.__version__}: {len(passed):,} tests pass, with {ours['calls']:,} calls of "
        f"runnext.dask.get. Of the {len(failed)} that fail, {len(failed) - len(suspects)} test "
        f"Dask's internals, {len(stock_failures)} fail on Dask's scheduler too, and "
        f"{len(faults)} only on runnext.",
        *faults,
        sep="\n",
    )
    return bool(faults) or not passed or ours["calls"] < len(passed) / 2


if __name__ == "__main__":
    sys.exit(main())
