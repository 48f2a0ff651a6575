"""Pulling from a registry on loopback, and converting images of extreme shapes."""

import gzip
import json
import re
import shutil
import subprocess
import tarfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench.measure import Contender, Sample, interleave, run
from bench.node import Command, Node, Unavailable
from bench.report import APPTAINER, GPURUN, AtMost, FasterThanApptainer, Result

# Runs its arguments, and prints the resident size of their largest process in MiB.
PEAK_MEMORY = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""
# Ten times the input may cost this much more, which leaves room for noise but not for a square.
IN_PROPORTION = AtMost(15)


@contextmanager
def registry(node: Node) -> Iterator[str]:
    """Yields the address of a registry whose storage goes away with it."""
    folder = node.folder("registry")
    configuration, log = folder / "config.yml", folder / "log"
    storage = {"filesystem": {"rootdirectory": str(folder / "storage")}}
    configuration.write_text(json.dumps({"version": "0.1", "storage": storage, "http": {"addr": "127.0.0.1:0"}}))
    with log.open("w") as output:
        server = subprocess.Popen(
            [node.program("docker-registry"), "serve", configuration], stdout=output, stderr=output
        )
    try:
        while not (listening := re.search(r'listening on ([\d.:]+)"', log.read_text())):
            if server.poll() is not None:
                raise Unavailable(f"docker-registry does not start: {log.read_text()}")
            time.sleep(0.05)
        yield listening[1]
    finally:
        server.kill()
        server.wait()
        shutil.rmtree(folder)


def push(node: Node, tree: Path, reference: str) -> None:
    """Pushes a tree as two gzip layers, /opt over the rest."""
    if tree == Path("/"):
        raise Unavailable("it needs the image's tree in a folder")
    layers = {
        node.work / "base.tar": ["--exclude=./opt", "--exclude=./.singularity.d", "."],
        node.work / "opt.tar": ["opt"],
    }
    for layer, members in layers.items():
        subprocess.run(["tar", "-C", node.require(tree), "-cf", layer, *members], check=True)
    source = ":".join(["tarball", *map(str, layers)])
    copy = [node.program("skopeo"), "--insecure-policy", "copy", "--quiet", "--dest-tls-verify=false"]
    subprocess.run([*copy, source, reference], check=True)
    for layer in layers:
        layer.unlink()


def with_peak_memory(node: Node, command: Command) -> Command:
    # The system's Python, since the account may be unable to run the caller's.
    return [node.require(Path("/usr/bin/python3")), "-c", PEAK_MEMORY, *command]


def compare_pulls(node: Node, name: str, tree: Path, runs: int) -> Iterator[Result]:
    output = node.folder("pulled")
    programs = {GPURUN: node.gpurun} | ({APPTAINER: Path(node.program("apptainer"))} if node.has_peers else {})
    peaks: list[float] = []

    def forget() -> None:
        node.forget()
        shutil.rmtree(node.work / "home/.apptainer", ignore_errors=True)

    def seconds(sample: Sample) -> float:
        peaks.append(float(sample.output))
        return sample.wall

    with registry(node) as address:
        reference = f"docker://{address}/image"
        push(node, tree, reference)
        contenders = [
            Contender(
                column,
                with_peak_memory(node, [program, "pull", "-F", "--no-https", output / column, reference]),
                forget,
            )
            for column, program in programs.items()
        ]
        times = interleave(node, contenders, runs, figure=seconds, keep_output=True, warm_up=False)
    sizes = {column: (output / column).stat().st_size / 2**20 for column in programs}
    memory = {column: max(peaks[turn :: len(programs)]) for turn, column in enumerate(programs)}
    shutil.rmtree(output)
    forget()
    yield Result(f"Pull {name} from a local registry", times, FasterThanApptainer(3))
    yield Result("Its SIF", sizes, AtMost(1.1 * sizes[APPTAINER]) if APPTAINER in sizes else None, "MiB")
    yield Result("Peak memory of that pull", memory, AtMost(512), "MiB")


def pull(node: Node) -> Iterator[Result]:
    yield from compare_pulls(node, "Debian with Python and gcc", node.tools / "debian", 3)


def pull_pytorch(node: Node) -> Iterator[Result]:
    yield from compare_pulls(node, "PyTorch", node.tree, 1)


def build_cost(node: Node, source: str | Path) -> tuple[float, float]:
    """The seconds and the MiB of memory that a build takes."""
    command = with_peak_memory(node, [node.gpurun, "build", "-F", node.folder("built") / "image.sif", source])
    sample = run(node, command, keep_output=True)
    return sample.wall, float(sample.output)


def scaling(work: str, tenth: tuple[float, float], whole: tuple[float, float]) -> Iterator[Result]:
    yield Result(f"Convert {work}", {GPURUN: whole[0]})
    yield Result("Peak memory of that", {GPURUN: whole[1]}, None, "MiB")
    growth = max(large / small for small, large in zip(tenth, whole, strict=True))
    yield Result("Growth of time or memory, from a tenth of that input", {GPURUN: growth}, IN_PROPORTION, "×")


def saved_image(node: Node, files: int) -> str:
    """What `docker save` writes, unpacked, for one layer of small files that all differ."""
    folder = node.folder("saved")
    with gzip.open(folder / "layer", "wb", compresslevel=1) as layer:
        for number in range(files):
            header = tarfile.TarInfo(f"usr/share/data/folder-{number // 1000}/sample-{number}.txt")
            header.size = tarfile.BLOCKSIZE
            layer.write(header.tobuf(tarfile.USTAR_FORMAT) + f"{number:{header.size}}".encode())
    (folder / "config").write_text("{}")
    (folder / "manifest.json").write_text(json.dumps([{"Config": "config", "Layers": ["layer"]}]))
    return f"docker-archive:{folder}"


def million_files(node: Node) -> Iterator[Result]:
    tenth, whole = (build_cost(node, saved_image(node, files)) for files in (100_000, 1_000_000))
    yield from scaling("a layer of 1 million files", tenth, whole)


def sparse_file(node: Node) -> Iterator[Result]:
    costs = []
    for gigabytes in (2, 20):
        with (node.folder("sparse") / "file").open("wb") as file:
            file.seek(gigabytes * 10**9)
            file.write(b"end")
        costs.append(build_cost(node, node.folder("sparse")))
    yield from scaling("a sparse file of 20 GB", *costs)


BENCHMARKS = [pull, pull_pytorch, million_files, sparse_file]
