"""Stand-ins for NCCL, RCCL and CuPy, which really move and reduce data between processes."""

import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

SOURCES = Path(__file__).parent
#: The folder that holds the stand-in ``cupy``.
SITE = SOURCES / "site"

VARIANTS = {
    "nccl": ["-DVERSION=22809"],
    "nccl-2.23": ["-DVERSION=22304"],
    "nccl-2.18": ["-DVERSION=21801"],
    "nccl-2.12": ["-DVERSION=21212"],
    "rccl": ["-DRCCL", "-DVERSION=22707"],
    "rccl-2.21": ["-DRCCL", "-DVERSION=22105"],
    "rccl-2.17": ["-DRCCL", "-DVERSION=21701"],
}


def _compile(output, *arguments):
    output.parent.mkdir(parents=True, exist_ok=True)
    command = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-pthread", "-Wall", "-o", output]
    return subprocess.Popen([*command, *arguments], cwd=SOURCES)


class Build:
    """The compiled variants, each laid out as an installation, and the log that all write to."""

    def __init__(self, folder):
        self.folder = folder
        self.device = folder / "libdevice.so"
        self._log = folder / "log"
        (folder / "parcels").mkdir()
        self.clear_log()
        sources = "device.c", "streams.c", "arithmetic.c"
        assert _compile(self.device, f'-DFOLDER="{folder}"', *sources, "-lm").wait() == 0
        common = ["-fvisibility=hidden", "communicators.c", "calls.c", self.device]
        compilers = [_compile(self.path(name), *flags, *common) for name, flags in VARIANTS.items()]
        soname = "libcuda.so.1"
        compilers.append(_compile(folder / soname, f"-Wl,-soname,{soname}", "cuda.c", self.device))
        assert not any([compiler.wait() for compiler in compilers])  # noqa: C419

    def path(self, variant):
        soname = "librccl.so.1" if variant.startswith("rccl") else "libnccl.so.2"
        return self.folder / variant / "lib" / soname

    def clear_log(self):
        self._log.write_text("")

    def events(self, kind):
        """The log's entries of one kind. Each has ``pid``, ``text`` and its own terms."""
        lines = (line.split() for line in self._log.read_text().splitlines())
        return [
            SimpleNamespace(
                pid=int(pid),
                text=" ".join(words),
                **dict(word.split("=") for word in words if "=" in word),
            )
            for pid, event, *words in lines
            if event == kind
        ]

    def created(self):
        """One entry for each ``Communicator`` and twin: the blocking children are left out."""
        return [e for e in self.events("create") if (e.origin, e.blocking) != ("split", "1")]

    def unfreed(self):
        created, freed = ({(e.pid, e.comm) for e in self.events(k)} for k in ("create", "free"))
        return created - freed
