"""Reading from the image: in bulk, from slow storage, and the memory that it takes."""

from collections.abc import Iterator

from bench import runtimes
from bench.measure import Contender, interleave, run
from bench.node import Node
from bench.report import APPTAINER, GPURUN, AtMost, FasterThanApptainer, Result, per_launch
from bench.slow_file import SlowFile

TWICE_APPTAINER = FasterThanApptainer(2)


def large_file(node: Node) -> Iterator[Result]:
    path = node.packages / "torch/lib/libtorch_cpu.so"
    size = int(node.inside(f"stat -c %s '{path}'")) >> 20
    figures = interleave(node, runtimes.everyone(node, ["/bin/cat", path]), 3)
    yield from per_launch(f"Read a file of {size} MiB", figures, TWICE_APPTAINER, TWICE_APPTAINER)


def find(node: Node) -> Iterator[Result]:
    count = int(node.inside(f"find /usr '{node.packages}' | wc -l"))
    figures = interleave(node, runtimes.everyone(node, ["/usr/bin/find", "/usr", node.packages]), 5)
    yield from per_launch(f"`find` over {count:,} names", figures, TWICE_APPTAINER, TWICE_APPTAINER)


def slow_storage(node: Node) -> Iterator[Result]:
    node.require_root()
    command = [node.python, "-c", "import torch"]
    with SlowFile(node.require(node.image), node.folder("slow"), delay=0.002) as slow:
        contenders = runtimes.launches(node, [*runtimes.gpurun(node, slow.path), *command])
        if node.has_peers:
            contenders.append(Contender(APPTAINER, [*runtimes.apptainer(node, slow.path), *command]))
        seconds, reads = {}, {}
        for contender in contenders:
            if contender.before:
                contender.before()
            slow.reads.clear()
            seconds[contender.name] = run(node, contender.command).wall
            reads[contender.name] = float(len(slow.reads))
    yield from per_launch("`import torch` with 2 ms added to each read", seconds, None, None)
    yield from per_launch("Reads of the image in that", reads, None, None, unit="")


def memory(node: Node) -> Iterator[Result]:
    node.forget()
    script = f"""
        python3 -c 'import torch' && du -s /usr >/dev/null && tar -cf - '{node.packages}/torch' 2>/dev/null | wc -c >&2
        for status in /proc/[0-9]*/status; do
            [ "$(readlink "${{status%status}}exe")" != '{node.gpurun}' ] || sed -n 's/^VmHWM://p' "$status"
        done
    """
    peak = sum(map(int, node.inside(script).split()[::2])) / 1024
    yield Result("The server's peak memory, importing and reading all of PyTorch", {GPURUN: peak}, AtMost(128), "MiB")


BENCHMARKS = [large_file, find, slow_storage, memory]
