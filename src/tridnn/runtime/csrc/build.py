"""`python build.py NAME LIBRARY TORCH_FOLDER STANDARD` builds the native replay.

Any number of processes may ask at once, and one does the work.
"""

import os
import re
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock

# Only what a warm call runs is optimised. It comes first, since the linker keeps the first copy of an inline function.
SOURCES = {"front": "-O2", "bind_run": "-O2", "program": "-O2", "bind_program": "-O0", "module": "-O0"}


def compile_in(folder: Path, name: str, torch: Path, standard: str) -> Path:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    includes = (torch / "include", sysconfig.get_path("include", "posix_prefix"), Path(sys.prefix, "include"))
    flags = [f"-std={standard}", "-fPIC", "-fvisibility=hidden", *(f"-I{each}" for each in includes)]
    # Without AT_PER_OPERATOR_HEADERS, PyTorch's headers declare every operator, which takes seconds.
    flags += ["-DAT_PER_OPERATOR_HEADERS", "-DNDEBUG", f"-DMODULE_NAME={name}"]

    def compiled(stem: str) -> Path:
        source, result = Path(__file__).with_name(f"{stem}.cpp"), folder / f"{stem}.o"
        subprocess.run([*compiler, *flags, SOURCES[stem], "-c", source, "-o", result], check=True)
        return result

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        objects = list(pool.map(compiled, SOURCES))
    libraries = [f"-L{torch / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"]
    subprocess.run([*compiler, "-shared", *objects, *libraries, "-o", folder / f"{name}.so"], check=True)
    return folder / f"{name}.so"


def build(name: str, library: Path, torch: Path, standard: str) -> None:
    library.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(library.with_suffix(".lock")), tempfile.TemporaryDirectory(dir=library.parent) as folder:
        if library.exists():
            return
        # The output goes to a file, since the process that asked may end first and close its pipes.
        with (log := library.with_suffix(".log")).open("w") as file:
            for stream in (1, 2):
                os.dup2(file.fileno(), stream)
        try:
            compile_in(Path(folder), name, torch, standard).replace(library)
        except subprocess.CalledProcessError:
            first = re.search(r"error: .*", log.read_text(errors="replace"))
            raise RuntimeError(f"{first[0] if first else 'the compiler failed'} (see {log})") from None


if __name__ == "__main__":
    os.nice(5)
    parent = os.dup(2)
    try:
        build(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), sys.argv[4])
    except (OSError, RuntimeError) as failure:
        os.write(parent, str(failure).encode())
        sys.exit(1)
