"""pmu-events from Debian's kernel source packages, fetched once into the user's cache."""

import os
import subprocess
import tempfile
from pathlib import Path

from support import lacking, need_tool

# Read at import, before tests point XDG_CACHE_HOME at catalogs of their own.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pmuscope-tests"


def kernel_tree(version="6.12"):
    """A kernel tree that has nothing but tools/perf/pmu-events."""
    package = f"linux-source-{version}"
    tree = CACHE / f"pmu-events-{version}"
    if not tree.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            if subprocess.run(
                [need_tool("apt-get"), "download", package], cwd=scratch, capture_output=True
            ).returncode:
                lacking(f"the Debian package {package}")
            unpack = (
                f"dpkg-deb --fsys-tarfile {package}_*.deb | tar -xO ./usr/src/{package}.tar.xz"
                f" | tar -xJ {package}/tools/perf/pmu-events"
            )
            subprocess.run(["bash", "-o", "pipefail", "-c", unpack], cwd=scratch, check=True)
            if not tree.exists():  # another run may have been faster
                Path(scratch, package).rename(tree)
    return tree
