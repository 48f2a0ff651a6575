"""Thousands of launches, some killed at a random moment. The others must not notice, and nothing may stay behind."""

import os
import random
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from bench.node import Node
from bench.report import GPURUN, AtMost, Result

LAUNCHES, AT_ONCE, SHARE_KILLED = 2000, 32, 0.2
OPTIONS = [[], ["--sharens"], ["--containall"], ["--writable-tmpfs"], ["--sharens", "--bind", "/tmp:/new/place"]]
JOB = ["sh", "-c", "cat /opt/app/keep.txt; show DEF_VAR"]
OUTPUT = "keep\nDEF_VAR=<from-def>\n"
SHARED_FOLDERS = [Path("/tmp"), Path("/var/tmp"), Path("/dev/shm")]


@dataclass
class Launch:
    options: list[str]
    # Seconds until SIGKILL, for a launch that gets it.
    lifetime: float | None = None
    # Whether the signal goes to its process group.
    with_group: bool = False

    def failure(self, node: Node, image: Path) -> str | None:
        command = [str(node.gpurun), "exec", *self.options, str(image), *JOB]
        pipe = subprocess.PIPE
        with subprocess.Popen(
            command, env=node.environment, stdout=pipe, stderr=pipe, text=True, start_new_session=True
        ) as process:
            if self.lifetime is not None:
                time.sleep(self.lifetime)
                (os.killpg if self.with_group else os.kill)(process.pid, signal.SIGKILL)
                return None
            try:
                output, errors = process.communicate(timeout=120)
            except subprocess.TimeoutExpired:
                process.kill()
                return f"{self.options} hung"
        if (process.returncode, output, errors) == (0, OUTPUT, ""):
            return None
        return f"{self.options} gave status {process.returncode}, {output!r} and {errors!r}"


def run_all(node: Node, image: Path, launches: list[Launch]) -> list[str]:
    with node.unprivileged(), ThreadPoolExecutor(AT_ONCE) as pool:
        return [failure for failure in pool.map(lambda launch: launch.failure(node, image), launches) if failure]


def processes(node: Node) -> set[str]:
    """Whatever descends from a launch has the run's folder in its environment or its binary's path."""
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if bytes(node.work) in (process / "environ").read_bytes() + os.readlink(bytes(process / "exe")):
                found.add(f"{process.name} {(process / 'cmdline').read_text()!r}")
        except OSError:
            continue
    return found


def lasting_processes(node: Node) -> set[str]:
    deadline = time.monotonic() + 10
    while processes(node) and time.monotonic() < deadline:
        time.sleep(0.1)
    return processes(node)


def mounts() -> set[str]:
    """A mount in a launch's own namespace lasts only as long as a process, so it shows among those."""
    return set(Path("/proc/self/mountinfo").read_text().splitlines())


def files(node: Node) -> set[str]:
    paths = [*node.work.rglob("*"), *(path for folder in SHARED_FOLDERS for path in folder.iterdir())]
    # Whether any launch lasts long enough to save the image's profile is a matter of chance.
    kept = node.work / "cache/gpurun/learnt/profiles"
    profiles = {kept, *kept.parents, *kept.glob("*.v1")}
    owned = (path for path in paths if os.path.lexists(path) and path.lstat().st_uid == node.account.pw_uid)
    return {str(path) for path in owned if path not in profiles}


def soak(node: Node) -> Iterator[Result]:
    image = node.require(node.tools / "fixtures/def.sif")
    # What undisturbed launches keep is the cache, not litter. They also show how long a launch takes under this load.
    began = time.monotonic()
    failures = run_all(node, image, [Launch(options) for options in OPTIONS * AT_ONCE])
    duration = (time.monotonic() - began) / len(OPTIONS)
    lasting_processes(node)
    mounts_before, files_before = mounts(), files(node)
    node.forget()

    dice = random.Random(1)
    launches = [
        Launch(
            dice.choice(OPTIONS),
            lifetime=dice.uniform(0, duration) if dice.random() < SHARE_KILLED else None,
            with_group=dice.random() < 0.5,
        )
        for _ in range(LAUNCHES)
    ]
    failures += run_all(node, image, launches)
    killed = sum(launch.lifetime is not None for launch in launches)
    findings = {
        f"Soak of {LAUNCHES:,} launches, {AT_ONCE} at a time, {killed} killed: others that failed": failures,
        "Soak: processes left": sorted(lasting_processes(node)),
        "Soak: mounts left": sorted(mounts() - mounts_before),
        "Soak: files left": sorted(files(node) - files_before),
    }
    for work, found in findings.items():
        for finding in found[:10]:
            print(f"soak: {finding}", file=sys.stderr)
        yield Result(work, {GPURUN: len(found)}, AtMost(0), "")


BENCHMARKS = [soak]
