"""How long it takes to start."""

import subprocess
from collections.abc import Iterator

from bench import runtimes
from bench.measure import Contender, interleave, warm
from bench.node import Node, Unavailable
from bench.report import APPTAINER, FasterThanApptainer, Result, TimesBareMetal, per_launch

SCIENCE = ("numpy", "sympy", "mpmath", "networkx")
IMPORT_SCIENCE = f"import {', '.join(SCIENCE)}"


def launch(node: Node) -> Iterator[Result]:
    figures = interleave(node, runtimes.everyone(node, ["/bin/true"]), 40)
    work = "Launch `true` with the driver and the CUDA check" if node.has_gpu else "Launch `true`"
    yield from per_launch(work, figures, FasterThanApptainer(), FasterThanApptainer(14))


def import_torch(node: Node) -> Iterator[Result]:
    warm(node.require(node.image))
    figures = interleave(node, runtimes.everyone(node, [node.python, "-c", "import torch"]), 7)
    yield from per_launch("`import torch`", figures, TimesBareMetal(2.0), TimesBareMetal(1.3), chart=True)


def import_science(node: Node) -> Iterator[Result]:
    figures = interleave(node, runtimes.everyone(node, [node.python, "-c", IMPORT_SCIENCE]), 5)
    yield from per_launch("Import NumPy, SymPy and NetworkX", figures, TimesBareMetal(), TimesBareMetal())


def compile_cpp(node: Node) -> Iterator[Result]:
    if not node.inside("command -v g++ || true"):
        raise Unavailable("the image has no g++")
    script = "echo '#include <bits/stdc++.h>' | /usr/bin/g++ -x c++ -c -o /dev/null -pipe -"
    figures = interleave(node, runtimes.everyone(node, ["/bin/sh", "-c", script]), 3)
    yield from per_launch("Compile all of C++'s standard headers", figures, TimesBareMetal(), TimesBareMetal())


def overlay(node: Node) -> Iterator[Result]:
    layer, image = node.folder("layer"), node.work / "overlay.img"
    for folder in ("upper/overlaid", "work"):
        (layer / folder).mkdir(parents=True)
    packages = node.require(node.tree / node.packages.relative_to("/"))
    names = [packages / name for name in (*SCIENCE, "numpy.libs")]
    subprocess.run(["cp", "-a", *names, layer / "upper/overlaid"], check=True)
    subprocess.run(
        [node.program("mke2fs"), "-q", "-t", "ext3", "-d", layer, image, "512M"], capture_output=True, check=True
    )
    options = ("--overlay", f"{image}:ro", "--env", "PYTHONPATH=/overlaid")
    command = [node.python, "-c", f"{IMPORT_SCIENCE}; assert sympy.__file__.startswith('/overlaid')"]
    contenders = runtimes.launches(node, [*runtimes.gpurun(node, node.image, *options), *command])
    if node.has_peers:
        contenders.append(Contender(APPTAINER, [*runtimes.apptainer(node, node.image, *options), *command]))
    target = FasterThanApptainer(2)
    yield from per_launch("The same imports from an ext3 overlay", interleave(node, contenders, 5), target, target)


BENCHMARKS = [launch, import_torch, import_science, overlay, compile_cpp]
