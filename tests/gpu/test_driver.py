"""The host's driver works inside an image that has none, however the container is set up."""

import os
import shutil
import tempfile
from pathlib import Path

from support import GPURUN, IMAGE, NVCC, PROGRAMS, GpuTest, gpurun, run

WORKS = "kernel wrote 42\n"
NO_DEVICE = "error 100\n"


class Driver(GpuTest):
    @classmethod
    def setUpClass(cls):
        cls.built = Path(tempfile.mkdtemp(prefix="gpurun-gpu."))
        cls.addClassCleanup(shutil.rmtree, cls.built)
        run([NVCC, "-arch=native", "-o", cls.built / "probe", PROGRAMS / "probe.cu"])
        (cls.built / "singularity").symlink_to(GPURUN)

    def probe(self, *flags, before=(), runtime=GPURUN, env=None):
        argv = [runtime, "exec", "-B", f"{self.built}:/mnt", *flags, IMAGE, *before, "/mnt/probe"]
        result = run(argv, env=env, check=False)
        return result.stdout or result.stderr

    def test_the_image_has_no_driver_of_its_own(self):
        self.assertEqual(self.probe("--no-nv"), "error 35\n")
        self.assertEqual(self.probe(runtime=self.built / "singularity"), "error 35\n")

    def test_nvidia_smi_shows_the_hosts_gpus_and_gpurun_says_nothing(self):
        inside = gpurun(IMAGE, "nvidia-smi", "-L")
        self.assertEqual((inside.stdout, inside.stderr), (run(["nvidia-smi", "-L"]).stdout, ""))

    def test_the_driver_loads_without_ld_library_path(self):
        self.assertEqual(self.probe(before=["env", "-u", "LD_LIBRARY_PATH"]), WORKS)
        listed = gpurun(IMAGE, "ldconfig", "-p").stdout
        for path in ["/.singularity.d/libs/libcuda.so.1\n", "/.singularity.d/libs/libcuda.so\n", "/libc.so.6\n"]:
            self.assertIn(path, listed)

    def test_a_stub_on_the_library_path_does_not_hide_the_driver(self):
        (self.work / "libcuda.so.1").symlink_to(Path(NVCC).resolve().parent.parent / "lib64/stubs/libcuda.so")
        on_the_host = run([self.built / "probe"], env={"LD_LIBRARY_PATH": str(self.work)}, check=False)
        self.assertEqual(on_the_host.stdout, "error 34\n")
        self.assertEqual(self.probe("--env", f"LD_LIBRARY_PATH={self.work}"), WORKS)

    def test_the_gpu_works_under_every_kind_of_isolation(self):
        os.mkdir("overlay")
        flag_sets = ["--writable-tmpfs", "--fakeroot", "--fakeroot --writable-tmpfs", "--overlay overlay", "--pid"]
        flag_sets += ["--ipc", "--uts", "--hostname box", "--net --network none", "--cleanenv", "--no-home"]
        flag_sets += ["--contain", "--containall", "--compat", "--nvccli"]
        for flags in flag_sets:
            with self.subTest(flags):
                self.assertEqual(self.probe("--nv", *flags.split(), runtime=self.built / "singularity"), WORKS)

    def test_the_gpu_works_in_a_writable_sandbox_and_in_its_app(self):
        app = Path("sandbox/scif/apps/probe/bin")
        app.mkdir(parents=True)
        shutil.copy(self.built / "probe", app)
        for library in [word for word in run(["ldd", app / "probe"]).stdout.split() if word.startswith("/")]:
            run(["cp", "-L", "--parents", library, "sandbox"])
        # The driver still asks for the libraries that newer glibcs have folded into libc.
        (libc,) = Path("sandbox").rglob("libc.so.6")
        for name in ["libm.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1"]:
            shutil.copy(Path("/", *libc.parent.parts[1:], name), libc.parent)
        for flags in [["--writable"], ["--writable", "--fakeroot"], ["--app", "probe"]]:
            with self.subTest(flags):
                self.assertEqual(gpurun("exec", *flags, "sandbox", "/scif/apps/probe/bin/probe").stdout, WORKS)

    def test_the_gpu_works_in_an_instance(self):
        name = f"gpu{os.getpid()}"
        gpurun("instance", "start", "--nv", "-B", f"{self.built}:/mnt", IMAGE, name)
        self.addCleanup(gpurun, "instance", "stop", name)
        self.assertEqual(gpurun("exec", f"instance://{name}", "/mnt/probe").stdout, WORKS)

    def test_cuda_sees_what_the_allocation_says(self):
        uuid = run(["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]).stdout.split()[0]
        for value, expected in [("0", WORKS), (uuid, WORKS), ("", NO_DEVICE), ("-1", NO_DEVICE)]:
            with self.subTest(value):
                self.assertEqual(self.probe("--containall", env={"CUDA_VISIBLE_DEVICES": value}), expected)
        self.assertEqual(self.probe("--gpus", "none"), NO_DEVICE)
        self.assertEqual(self.probe("--gpus", "0", "--gpu-per-rank"), WORKS)
