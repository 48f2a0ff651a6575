"""Breaks the image's real PyTorch, JAX and CuPy, and compares each verdict with what the script then does.

Binds hide a library or put another in its place, so the image stays as it is. Its paths are the node's own.
"""

import importlib.util
import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from support import IMAGE, NVCC, GpuTest, gpurun, run

SCRIPTS = {
    "torch": """
import torch
x = torch.ones(64, 64, device="cuda")
assert (x @ x).sum().item() == 64**3
""",
    "torch_layers": """
import torch
layer = torch.nn.Conv2d(8, 8, 3).cuda()
layer(torch.ones(4, 8, 32, 32, device="cuda")).sum().item()
""",
    "jax": """
import jax
import jax.numpy as jnp
x = jnp.ones((64, 64))
assert jax.default_backend() == "gpu" and float((x @ x).sum()) == 64**3
""",
    "cupy": """
import cupy
assert int((cupy.arange(8) + 1).sum()) == 36
""",
    "cupy_product": """
import cupy
x = cupy.ones((64, 64))
assert float((x @ x).sum()) == 64**3
""",
}
TOOLKIT = Path(NVCC).resolve().parents[1]
VARIABLES = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "CUPY_CACHE_IN_MEMORY": "1"}


@dataclass
class Case:
    script: str
    # intact; removed; moved off the loader's path; moved, and on LD_LIBRARY_PATH; or of an older release, under
    # that release's name (older) or under the name that is asked for (renamed).
    change: str = "intact"
    library: str = ""


CASES = [
    *(Case(script) for script in SCRIPTS),
    Case("torch", "removed", "libcublas.so"),
    Case("torch", "removed", "libcudnn.so"),
    Case("torch", "removed", "libnccl.so"),
    Case("torch", "removed", "libcupti.so"),
    Case("torch", "removed", "libnvJitLink.so"),
    Case("torch", "removed", "libcusolver.so"),
    Case("torch", "moved", "libcufft.so"),
    Case("torch", "on the path", "libcufft.so"),
    Case("torch", "older", "libcudart.so"),
    Case("torch", "renamed", "libcublas.so"),
    Case("torch", "removed", "libcudnn_ops.so"),
    Case("torch_layers", "removed", "libcudnn_graph.so"),
    Case("torch_layers", "removed", "libcudnn_cnn.so"),
    Case("torch_layers", "removed", "libcudnn_engines_precompiled.so"),
    Case("jax", "removed", "libcudnn.so"),
    Case("jax", "removed", "libcudnn_graph.so"),
    Case("jax", "removed", "libcublas.so"),
    Case("jax", "removed", "libcupti.so"),
    Case("jax", "removed", "libcusolver.so"),
    Case("jax", "removed", "libnccl.so"),
    Case("jax", "removed", "libnvrtc.so"),
    Case("jax", "removed", "ptxas"),
    Case("jax", "moved", "libcusparse.so"),
    Case("jax", "on the path", "libcudnn.so"),
    Case("jax", "older", "libcudart.so"),
    Case("cupy", "removed", "libnvrtc.so"),
    Case("cupy", "removed", "libnvrtc-builtins.so"),
    Case("cupy", "removed", "libcublas.so"),
    Case("cupy", "removed", "libcudart.so"),
    Case("cupy", "older", "libnvrtc.so"),
    Case("cupy", "renamed", "libnvrtc.so"),
    Case("cupy_product", "removed", "libcublas.so"),
]


def folders():
    """Where the node has NVIDIA's libraries and compilers."""
    packages = Path(importlib.util.find_spec("torch").origin).parents[1]
    found = [*packages.glob("nvidia/*/lib"), *packages.glob("nvidia/*/bin")]
    found += [TOOLKIT / "lib64", TOOLKIT / "bin", *Path("/usr/lib").glob("*-linux-gnu")]
    return sorted({folder.resolve() for folder in found if folder.is_dir()})


def older_release(name, destination):
    """Builds a library that has the soname of the release before `name`'s. Returns that soname."""
    stem, version = name.split(".so.")
    soname = f"{stem}.so.{int(version.split('.')[0]) - 1}"
    run(["cc", "-shared", "-xc", "/dev/null", f"-Wl,-soname,{soname}", "-o", destination])
    return soname


def flags_of(case, work):
    """Covers each folder that has the library with one of links to the rest of it."""
    flags, moved = [], work / "moved"
    moved.mkdir(parents=True)
    for number, folder in enumerate(folders()):
        names = sorted(os.listdir(folder))
        broken = [it for it in names if case.library and it.startswith(case.library)]
        if not broken:
            continue
        cover, original = work / str(number), Path(f"/mnt/{number}")
        cover.mkdir()
        for name in names:
            if name not in broken:
                (cover / name).symlink_to(original / name)
            elif case.change in ("moved", "on the path"):
                if not (moved / name).is_symlink():
                    (moved / name).symlink_to(original / name)
            elif case.change in ("older", "renamed") and ".so." in name:
                soname = older_release(name, cover / name)
                if case.change == "older":
                    (cover / name).rename(cover / soname)
        flags += ["--bind", f"{folder}:{original}", "--bind", f"{cover}:{folder}"]
    assert flags or case.change == "intact", f"the node has no {case.library}"
    if case.change == "on the path":
        flags += ["--env", f"LD_LIBRARY_PATH={moved}"]
    return flags


class Breakages(GpuTest):
    def outcome(self, number, case):
        script = self.work / f"use_{case.script}.py"
        job = [*flags_of(case, self.work / str(number)), IMAGE, "python3", script]
        checked = gpurun("check", "--this-node", "--format=json", *job, check=False)
        results = json.loads(checked.stdout)["results"]
        self.assertTrue(results, checked.stderr)
        launched = gpurun("exec", "--cuda-check=warn", *job, env=VARIABLES, check=False)
        return results[0], launched

    def test_no_verdict_is_false_and_the_launch_warns_of_each_failure(self):
        for name, text in SCRIPTS.items():
            (self.work / f"use_{name}.py").write_text(text)
        with ThreadPoolExecutor(12) as pool:
            outcomes = list(pool.map(self.outcome, range(len(CASES)), CASES))
        for case, (result, launched) in zip(CASES, outcomes, strict=True):
            verdict, ran = result["verdict"], launched.returncode == 0
            first = result["reasons"][0]
            last_line = ["", *launched.stderr.strip().splitlines()][-1]
            print(f"{case.script} {case.library} {case.change}: {verdict}, ran={ran}")
            print(f"    {first['message']} [{first['file']}]\n    {last_line[:200]}")
            with self.subTest(case):
                self.assertIn(verdict.split("-")[0], ("works" if ran else "fails", "unknown"))
                if verdict != "unknown":
                    self.assertEqual("gpurun: warning" in launched.stderr, not ran)
                if verdict == "fails":
                    self.assertIn(case.library, first["message"])
                if case.change == "intact":
                    self.assertTrue(ran and verdict != "unknown", launched.stderr)
                    self.assertNotIn("torchvision", json.dumps(result["reasons"]))
        failures = [result for result, _ in outcomes if result["verdict"] == "fails"]
        self.assertGreaterEqual(len(failures), 15)

    def test_no_reason_names_a_runtime_that_another_wheel_bundles(self):
        report = gpurun("check", "--this-node", "--format=json", IMAGE, check=False)
        reasons = json.loads(report.stdout)["results"][0]["reasons"]
        bundled = [it for it in reasons if "torchvision.libs" in (it["file"] or "")]
        self.assertTrue(reasons)
        self.assertEqual([it for it in bundled if "torchvision" not in it["message"]], [])
