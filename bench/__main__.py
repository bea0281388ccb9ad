import argparse
import os
import resource
import shutil
import sys
import tempfile
from pathlib import Path

from bench import exactness, library, relays, report, scale, speed
from bench.rig import LOAD_CORE, WORK

_ALL = (
    speed.throughput,
    speed.latency,
    speed.streams,
    exactness.overshoot,
    speed.variety,
    exactness.bursts,
    exactness.tokens,
    scale.queue,
    scale.ledger,
    scale.memory,
    scale.database,
    library.library,
    library.dispatcher,
)
BENCHMARKS = {benchmark.__name__: benchmark for benchmark in _ALL}


class Run:
    def __init__(self, folder, names, seconds):
        self.folder, self.relays, self.seconds = folder, names, seconds
        self.figures, self.charted, self.notes = {}, {}, []

    def fresh_folder(self):
        return Path(tempfile.mkdtemp(dir=self.folder))

    def record(self, label, name, value, chart=False):
        print(f"  {label}: {name} {value:,.3f}", file=sys.stderr)
        self.figures.setdefault(label, {})[name] = value
        if chart:
            self.charted[label] = self.figures[label]

    def note(self, text):
        self.notes.append(text)


def main():
    listing = "\n".join(f"  {name:12}{benchmark.__doc__}" for name, benchmark in BENCHMARKS.items())
    parser = argparse.ArgumentParser(
        "make bench ARGS=", epilog=f"benchmarks:\n{listing}", formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("benchmarks", nargs="*", help="default: all, which takes about half an hour")
    parser.add_argument("--relays", default=",".join(relays.RELAYS), help="default: %(default)s")
    parser.add_argument("--seconds", type=int, default=2, help="the length of each run of wrk")
    arguments = parser.parse_args()
    if unknown := {*arguments.benchmarks} - BENCHMARKS.keys() or {*arguments.relays.split(",")} - relays.RELAYS.keys():
        parser.error(f"no such benchmark or relay: {', '.join(unknown)}")
    if missing := [
        name for name in ("wrk", "nginx", "taskset") if not shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    ]:
        parser.error(f"install {' and '.join(missing)} first")

    os.sched_setaffinity(0, {LOAD_CORE})
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    WORK.mkdir(exist_ok=True)
    charted = {}
    with (WORK / "results.md").open("w") as results:
        for name in arguments.benchmarks or BENCHMARKS:
            with tempfile.TemporaryDirectory(dir=WORK) as folder:  # on the project's disk: /tmp may never sync
                BENCHMARKS[name](run := Run(Path(folder), arguments.relays.split(","), arguments.seconds))
            for file in (sys.stdout, results):
                print(f"\n## {name}\n", report.table(run.figures), *run.notes, sep="\n", file=file, flush=True)
            charted |= run.charted
    if charted:
        (WORK / "chart.svg").write_text(report.chart(charted))
        print(f"\nThe chart is in {WORK / 'chart.svg'}")


main()
