"""Compares `gpurun check` and the gate with what programs then do on this node's GPU.

GPURUN_GPU_COMPAT may name a cuda-compat folder for a driver newer than the node's, to try forward compatibility too.
"""

import json
import os
import re
import shutil
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support import IMAGE, NVCC, GpuTest, gpurun, run

KERNEL = """
__global__ void NAME_kernel(int *out) { *out = 42; }
int NAME() {
    int *device, host = 0;
    if (int error = cudaMalloc(&device, sizeof host)) return error;
    NAME_kernel<<<1, 1>>>(device);
    if (int error = cudaGetLastError()) return error;
    if (int error = cudaMemcpy(&host, device, sizeof host, cudaMemcpyDeviceToHost)) return error;
    return host != 42;
}
"""
# Each gives 0 or an error code. `second` is absent from most programs.
MAIN = """
#include <cstdio>
int first();
__attribute__((weak)) int second() { return 0; }
int main() {
    int error = first();
    printf("%d\\n", error = error ? error : second());
    return error != 0;
}
"""
FFT = """
#include <cuda_runtime.h>
#include <cufft.h>
int first() {
    cufftHandle plan;
    cufftComplex *data;
    if (int error = cudaMalloc(&data, 256 * sizeof *data)) return error;
    if (int error = cufftPlan1d(&plan, 256, CUFFT_C2C, 1)) return error;
    if (int error = cufftExecC2C(plan, data, data, CUFFT_FORWARD)) return error;
    return cudaDeviceSynchronize();
}
"""
BLAS = """
#include <cublas_v2.h>
#include <cuda_runtime.h>
int first() {
    cublasHandle_t handle;
    float *a, one = 1;
    if (int error = cudaMalloc(&a, 2 * 64 * sizeof *a)) return error;
    if (int error = cublasCreate(&handle)) return error;
    if (int error = cublasSgemm(handle, CUBLAS_OP_N, CUBLAS_OP_N, 8, 8, 8, &one, a, 8, a, 8, &one, a + 64, 8)) return error;
    return cudaDeviceSynchronize();
}
"""
NEEDED_BY_DRIVER = ("libm.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1")
RUNS = ("works", "works-with-limits")
TOOLKIT_LIBRARIES = Path(NVCC).resolve().parents[1] / "lib64"


def gencode(*codes):
    """nvcc's flags for codes such as sm_90a and compute_80."""
    return [f"-gencode=arch=compute_{code.split('_')[1]},code={code}" for code in codes]


def raise_ptx_version(program, steps):
    """Makes a program's uncompressed PTX claim a later ISA, as a newer nvcc would have written it."""
    data = bytearray(program.read_bytes())
    for container in re.finditer(b"\x50\xed\x55\xba\x01\x00\x10\x00", bytes(data)):
        entry = container.start() + 16
        end = entry + struct.unpack_from("<Q", data, entry - 8)[0]
        while entry < end:
            kind, _, header, size = struct.unpack_from("<HHIQ", data, entry)
            if kind == 1:
                data[entry + 24] += steps
                data[data.index(b".version ", entry) + len(b".version 9.")] += steps
            entry += header + size
    program.write_bytes(data)


class Verdicts(GpuTest):
    def setUp(self):
        super().setUp()
        self.root = self.work / "root"
        for folder in ("bin", "usr/lib", "etc", "dev", "proc", "sys", "tmp"):
            (self.root / folder).mkdir(parents=True)
        for name, text in {"main.cpp": MAIN, "fft.cpp": FFT, "blas.cpp": BLAS}.items():
            (self.work / name).write_text(text)
        for name in ("first", "second"):
            (self.work / f"{name}.cu").write_text(KERNEL.replace("NAME", name))
        run(["c++", "-c", "main.cpp"])
        capability = run(
            ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
        ).stdout.split()[0]
        self.own = capability.replace(".", "")

    def build(self, name, *arguments):
        run([NVCC, "main.o", *arguments, "-o", self.root / "bin" / name])
        return self.root / "bin" / name

    def build_from_objects(self, name, *codes):
        """Links without -gencode, as makefiles do: nvcc then adds an empty cubin for its default architecture."""
        objects = [f"{name}.{index}.o" for index in range(len(codes))]
        for source, code, target in zip(
            ("first.cu", "second.cu"), codes, objects, strict=False
        ):
            run([NVCC, "-c", source, *gencode(code), "-o", target])
        self.build(name, *objects)

    def build_relocatable(self, name, *codes):
        """Each object has a list of codes. The device linker makes machine code for nvcc's default architecture alone."""
        objects = [f"{name}.{index}.o" for index in range(len(codes))]
        for source, code, target in zip(("first.cu", "second.cu"), codes, objects, strict=False):
            run([NVCC, "-dc", source, *gencode(*code), "-o", target])
        self.build(name, *objects)

    def build_with_library(self, name, code):
        library = self.root / "usr/lib" / f"lib{name}.so"
        run(
            [
                NVCC,
                "-shared",
                "-Xcompiler=-fPIC",
                "first.cu",
                *gencode(code),
                "-o",
                library,
            ]
        )
        run(
            [
                "c++",
                "main.o",
                f"-L{library.parent}",
                f"-l{name}",
                "-o",
                self.root / "bin" / name,
            ]
        )

    def build_newer_ptx(self, name, *codes):
        raise_ptx_version(
            self.build(name, "first.cu", "--no-compress", *gencode(*codes)), 2
        )

    def install_libraries(self):
        """Copies what the programs load into the image, but for the driver."""
        search = {"LD_LIBRARY_PATH": f"{self.root}/usr/lib:{TOOLKIT_LIBRARIES}"}
        listing = run(["ldd", *(self.root / "bin").iterdir()], env=search).stdout
        for name, path in set(re.findall(r"^\t(\S+) => (/\S+)", listing, re.MULTILINE)):
            if not (self.root / "usr/lib" / name).exists() and name != "libcuda.so.1":
                shutil.copy(path, self.root / "usr/lib" / name)
        libc = Path(re.findall(r"^\tlibc\.so\.6 => (\S+)", listing, re.MULTILINE)[0])
        for name in NEEDED_BY_DRIVER:
            shutil.copy(libc.with_name(name), self.root / "usr/lib")
        for loader in set(re.findall(r"^\t(/\S+) \(", listing, re.MULTILINE)):
            (self.root / loader[1:]).parent.mkdir(exist_ok=True)
            shutil.copy(loader, self.root / loader[1:])

    def observe(self, name):
        """The verdict, what the gate did, and the CUDA error that the program gets without the gate."""
        program = f"/bin/{name}"
        result = json.loads(
            gpurun("check", "--format=json", self.root, program, check=False).stdout
        )["results"][0]
        gated = gpurun(self.root, program, check=False)
        truth = (
            gpurun("--cuda-check=off", self.root, program, check=False)
            if gated.returncode == 255
            else gated
        )
        self.assertRegex(truth.stdout, r"^\d+\n$", f"{name}: {truth.stderr}")
        gate = (
            "refused"
            if gated.returncode == 255
            else "warned"
            if gated.stderr
            else "silent"
        )
        return result, gate, int(truth.stdout)

    def compare(self, undecidable=(), not_refusable=()):
        self.install_libraries()
        names = sorted(path.name for path in (self.root / "bin").iterdir())
        with ThreadPoolExecutor(8) as pool:
            observed = dict(zip(names, pool.map(self.observe, names), strict=True))
        print(f"\n{'program':36}{'verdict':20}{'gate':10}CUDA error")
        for name, (result, gate, error) in observed.items():
            print(f"{name:36}{result['verdict']:20}{gate:10}{error}")
        for name, (result, gate, error) in observed.items():
            with self.subTest(name, reasons=result["reasons"]):
                if name in undecidable:
                    self.assertEqual((result["verdict"], gate), ("unknown", "silent"))
                elif error == 0:
                    self.assertIn(result["verdict"], RUNS)
                    self.assertEqual(gate, "silent")
                else:
                    self.assertEqual(result["verdict"], "fails")
                    # Relocatable code for another GPU shows as a symbol that is not found.
                    self.assertIn(
                        f"({209 if error == 500 else error})",
                        result["reasons"][0]["error"],
                    )
                    self.assertEqual(
                        gate, "warned" if name in not_refusable else "refused"
                    )
        return observed

    def test_each_verdict_is_what_the_program_then_does(self):
        own = f"sm_{self.own}"
        known = run([NVCC, "--list-gpu-code"]).stdout.split()
        other = next(code for code in reversed(known) if code[:-1] != own[:-1])
        oldest = known[0].replace("sm_", "compute_")
        with_suffixes = [
            code + suffix
            for code in known
            for suffix in "af"
            if self.is_known(code + suffix)
        ]
        singles = (
            known
            + [
                code.replace("sm_", "compute_")
                for code in known[:6] + with_suffixes[:3]
            ]
            + with_suffixes[:5]
        )
        mixes = [[code] for code in singles] + [
            [code for code in known if code[:-1] != own[:-1]],
            [own, other],
            [other, oldest],
            [other, other.replace("sm_", "compute_")],
        ]
        flags = {
            "default": [],
            "all-major": ["-arch=all-major"],
            "zstd": [*gencode(own), "--compress-mode=size", "-Xfatbin=-compress-all"],
            "lz4": [*gencode(own), "--compress-mode=speed", "-Xfatbin=-compress-all"],
            "zstd-other": [
                *gencode(other),
                "--compress-mode=size",
                "-Xfatbin=-compress-all",
            ],
            "shared-runtime": [*gencode(own), "-cudart=shared"],
            "shared-runtime-other": [*gencode(other), "-cudart=shared"],
            "stripped": [*gencode(own), "-Xlinker=-s"],
            "relocatable": [*gencode(own), "-rdc=true"],
            "relocatable-other": [*gencode(other), "-rdc=true"],
            "relocatable-default": ["second.cu", "-rdc=true"],
            "relocatable-ptx": [*gencode(oldest), "-rdc=true"],
            "link-time-optimised": [f"-arch={own}", "-dlto", "-rdc=true"],
            "link-time-optimised-oldest": [f"-arch={known[0]}", "-dlto", "-rdc=true"],
        } | {"+".join(codes)[:34]: gencode(*codes) for codes in mixes}
        jobs = [
            (self.build, name, "first.cu", *arguments)
            for name, arguments in flags.items()
        ] + [
            (self.build, "cufft", "fft.cpp", "-lcufft"),
            (self.build, "cublas", "blas.cpp", "-lcublas"),
            (self.build_from_objects, "linked-later", own),
            (self.build_from_objects, "linked-later-other", other),
            (self.build_from_objects, "half", own, other),
            (self.build_relocatable, "relocatable-not-linked", [known[0], own]),
            (self.build_relocatable, "relocatable-half", [known[0], oldest], [known[0]]),
            (self.build_with_library, "library", own),
            (self.build_with_library, "library-other", other),
            (self.build_newer_ptx, "newer-ptx", oldest),
            (self.build_newer_ptx, "newer-ptx-unused", own, oldest),
        ]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(lambda job: job[0](*job[1:]), jobs))
        observed = self.compare(undecidable=["half"], not_refusable=["library-other"])
        self.assertEqual(observed[own][0]["verdict"], "works")
        self.assertEqual(
            (observed[oldest][0]["verdict"], observed[other][2]),
            ("works-with-limits", 209),
        )

    def is_known(self, code):
        return (
            run(
                [NVCC, "--dryrun", "-c", "first.cu", *gencode(code)], check=False
            ).returncode
            == 0
        )

    def test_an_older_compat_driver_is_never_loaded(self):
        compat = self.root / "usr/local/cuda/compat"
        compat.mkdir(parents=True)
        stand_in = ["cc", "-shared", "-xc", "-", "-o", compat / "libcuda.so.470.57.02"]
        subprocess.run(
            stand_in, input=b"int cuInit(int flags) { return 803; }", check=True
        )
        (compat / "libcuda.so.1").symlink_to("libcuda.so.470.57.02")
        rpath = "-Xlinker=--disable-new-dtags,-rpath,/usr/local/cuda/compat"
        self.build("rpath", "first.cu", *gencode(f"sm_{self.own}"), rpath)
        self.assertEqual(self.compare()["rpath"][2], 0)

    def test_a_newer_compat_driver_is_loaded_only_where_it_helps(self):
        if not os.environ.get("GPURUN_GPU_COMPAT"):
            self.skipTest("GPURUN_GPU_COMPAT names no cuda-compat folder")
        shutil.copytree(
            os.environ["GPURUN_GPU_COMPAT"],
            self.root / "usr/local/cuda/compat",
            symlinks=True,
        )
        self.build_newer_ptx("newer-ptx", f"compute_{self.own}")
        self.build("machine-code", "first.cu", *gencode(f"sm_{self.own}"))
        uses = {
            name: (result["compat"] is not None, error)
            for name, (result, _, error) in self.compare().items()
        }
        self.assertEqual(uses, {"newer-ptx": (True, 0), "machine-code": (False, 0)})

    def test_the_pytorch_image_runs_here_and_fails_on_an_old_driver(self):
        def check(*target):
            print(gpurun("check", *target, IMAGE, check=False).stdout)
            return json.loads(
                gpurun("check", "--format=json", *target, IMAGE, check=False).stdout
            )["results"][0]

        here = check()
        self.assertIn(here["verdict"], RUNS)
        self.assertTrue(
            any("libtorch_cuda" in (reason["file"] or "") for reason in here["reasons"])
        )
        job = gpurun(
            IMAGE,
            "python3",
            "-c",
            "import torch; print(int(torch.ones(4, device='cuda').sum()))",
        )
        self.assertEqual(job.stdout, "4\n")
        self.assertNotIn("gpurun:", job.stderr)
        self.assertEqual(check("--driver=460.32.03", "--gpu=a100")["verdict"], "fails")
