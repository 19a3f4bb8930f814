"""Builds what a guest boots from, into a cache. Debian packages are only unpacked, never installed."""

import fcntl
import hashlib
import lzma
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

LAB = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pmuscope-lab"
RECIPE = 1  # raise this after changing how a part is built
KERNEL_PACKAGES = {"6.12": "linux-image-6.12-arm64", "6.1": "linux-image-arm64"}
PYTHON_VERSION = sysconfig.get_python_version()  # the guest's too, so that bytecode compiled here fits
PYTHON = f"python{PYTHON_VERSION}"
USERLAND_SUITE = "forky"  # Debian 14, the first with Python 3.15
USERLAND_PACKAGES = ("busybox-static", PYTHON, "libstdc++6", "linux-perf")
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
BOOT_MODULES = ("virtio_pci", "virtio_console", "9pnet_virtio", "9p")
CROSS_COMPILER = "aarch64-linux-gnu-gcc"
SEARCH_PATH = os.environ.get("PATH", os.defpath) + ":/usr/sbin:/sbin"
TOOLS = ("qemu-system-aarch64", CROSS_COMPILER, "apt-get", "cpio", "depmod", "make", "setpriv")


def call(*command, **options):
    """Run a build tool and return its output."""
    environment = {**os.environ, "PATH": SEARCH_PATH, "LC_ALL": "C"}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment, **options)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def cached(name, inputs, build):
    """The directory that `build(directory)` fills, built once for each value of `inputs`."""
    digest = hashlib.sha256(repr((RECIPE, inputs)).encode()).hexdigest()[:12]
    directory = CACHE / f"{name}-{digest}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (directory / ".ready").exists():
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir()
            build(directory)
            (directory / ".ready").touch()
    return directory


def compile_python(directory, path_in_guest):
    """Compiling under emulation is very slow. Packages hold files that are not meant to compile."""
    command = [sys.executable, "-m", "compileall", "-qq", "-j0", "--invalidation-mode", "unchecked-hash"]
    subprocess.run([*command, "-s", directory, "-p", path_in_guest, directory], check=False)


def _mirror():
    release = f"Release: {platform.freedesktop_os_release()['VERSION_CODENAME']}"
    return call("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)", release).split()[0]


class Archive:
    """The host's apt sources, or another suite of its mirror, with package lists in a scratch directory."""

    def __init__(self, directory, *options, suite=None):
        self.directory = directory
        for part in ("lists", "archives"):
            (directory / part / "partial").mkdir(parents=True)
        (directory / "status").touch()
        self.options = ["-qq", f"-oDir::Cache={directory}", f"-oDir::State::Lists={directory}/lists"]
        self.options += [f"-oDir::State::status={directory}/status", "-oAcquire::Retries=3", *options]
        if suite:
            (directory / "sources.list").write_text(f"deb [signed-by={KEYRING}] {_mirror()} {suite} main\n")
            self.options += [f"-oDir::Etc::SourceList={directory}/sources.list", "-oDir::Etc::SourceParts=-"]
        self.get("update")

    def get(self, *arguments):
        call("apt-get", *self.options, *arguments, cwd=self.directory / "archives")

    def dependencies(self, package, pattern):
        listing = call("apt-cache", *self.options, "depends", package)
        return sorted(set(re.findall(rf"Depends: <?({pattern})", listing)))

    def unpack_into(self, root):
        for package in (self.directory / "archives").glob("*.deb"):
            tar = self.directory / "package.tar"
            call("sh", "-c", 'dpkg-deb --fsys-tarfile "$0" >"$1"', package, tar)
            call("tar", "-xf", tar, "--keep-directory-symlink", "-C", root)
        shutil.rmtree(self.directory)


def userland():
    """The guest's root file system."""

    def build(root):
        for name in ("bin", "sbin", "lib"):
            (root / "usr" / name).mkdir(parents=True)
            (root / name).symlink_to(f"usr/{name}")
        for name in ("proc", "sys", "dev", "tmp", "run", "opt/site", "opt/job", "opt/out"):
            (root / name).mkdir(parents=True)
        arm64 = ("-oAPT::Architecture=arm64", "-oAPT::Architectures=arm64")
        archive = Archive(root / "apt", *arm64, suite=USERLAND_SUITE)
        archive.get("-y", "--download-only", "--no-install-recommends", "install", *USERLAND_PACKAGES)
        archive.unpack_into(root)
        (root / "bin/sh").symlink_to("busybox")
        (root / "etc/passwd").write_text("root:x:0:0::/tmp:/bin/sh\nuser:x:1000:1000::/tmp:/bin/sh\n")
        (root / "bin/python").symlink_to(PYTHON)
        compile_python(root / "usr/lib" / PYTHON, f"/usr/lib/{PYTHON}")

    return cached("userland", (USERLAND_SUITE, USERLAND_PACKAGES), build)


def wheels():
    """The guest's Python packages."""
    requirements = LAB / "guest-requirements.txt"

    def build(site):
        platforms = ["--platform=manylinux_2_28_aarch64", "--platform=manylinux2014_aarch64"]
        options = [*platforms, "--only-binary=:all:", "--no-compile"]
        call(sys.executable, "-m", "pip", "install", "--target", site, *options, "-r", requirements)
        for tests in list(site.glob("**/tests")):
            shutil.rmtree(tests, ignore_errors=True)
        compile_python(site, "/opt/site")

    return cached("wheels", (PYTHON, requirements.read_text()), build)


def kernel(version):
    """A directory with `vmlinuz`, the modules needed to boot in `boot-modules`, and `headers`."""

    def build(directory):
        archive = Archive(directory / "apt", "-oAPT::Architectures::=arm64")
        [image] = archive.dependencies(f"{KERNEL_PACKAGES[version]}:arm64", r"linux-image-[^:>\s]+")
        release = image.removeprefix("linux-image-")
        headers = f"linux-headers-{release}"
        # Without a suffix, apt picks the host's architecture: kbuild's programs must run here.
        shared = archive.dependencies(f"{headers}:arm64", r"linux-kbuild-[^:>\s]+|linux-headers-\S+-common")
        archive.get("download", f"{image}:arm64", f"{headers}:arm64", *shared)
        archive.unpack_into(directory)
        (directory / f"boot/vmlinuz-{release}").rename(directory / "vmlinuz")
        (directory / "headers").symlink_to(f"usr/src/{headers}")
        makefile = directory / "headers/Makefile"
        makefile.write_text(makefile.read_text().replace(" /usr/src/", f" {directory}/usr/src/"))
        _keep_boot_modules(directory, release)

    return cached(f"kernel-{version}", KERNEL_PACKAGES[version], build)


def _keep_boot_modules(directory, release):
    call("depmod", "-b", directory, release)
    steps = call("modprobe", "-d", directory, "-S", release, "-C", os.devnull, "-aD", *BOOT_MODULES)
    (directory / "boot-modules").mkdir()
    for order, path in enumerate(dict.fromkeys(re.findall(r"^insmod (\S+)", steps, re.MULTILINE))):
        with (lzma.open if path.endswith(".xz") else open)(path, "rb") as module:
            (directory / f"boot-modules/{order:02}.ko").write_bytes(module.read())
    shutil.rmtree(directory / "lib/modules")


def initrd(version):
    root, boot_modules, init = userland(), kernel(version) / "boot-modules", LAB / "init"

    def build(directory):
        tree = directory / "tree"
        shutil.copytree(boot_modules, tree)
        shutil.copy(root / "bin/busybox", tree)
        shutil.copy(init, tree)
        (tree / "init").chmod(0o755)
        call("sh", "-c", "find . | cpio --quiet -o -H newc >../initrd", cwd=tree)
        shutil.rmtree(tree)

    return cached(f"initrd-{version}", (root, boot_modules, init.read_text()), build) / "initrd"


def _sources(source):
    return [source, *sorted(source.parent.glob("*.h"))]


def module(name, version):
    """modules/NAME.c, built for a kernel."""
    sources, headers = _sources(LAB / f"modules/{name}.c"), kernel(version) / "headers"

    def build(directory):
        for source in sources:
            shutil.copy(source, directory)
        (directory / "Kbuild").write_text(f"obj-m := {name}.o\n")
        settings = [f"M={directory}", "CROSS_COMPILE=aarch64-linux-gnu-", "CONFIG_DEBUG_INFO_BTF_MODULES="]
        call("make", "-s", "-C", headers.resolve(), *settings, "modules")

    inputs = (headers, [source.read_text() for source in sources])
    return cached(f"module-{name}-{version}", inputs, build) / f"{name}.ko"


def program(name):
    """programs/NAME.c, as a static executable."""
    sources = _sources(LAB / f"programs/{name}.c")

    def build(directory):
        call(CROSS_COMPILER, "-O1", "-g", "-static", "-pthread", "-o", directory / name, sources[0])

    return cached(f"program-{name}", [source.read_text() for source in sources], build) / name
