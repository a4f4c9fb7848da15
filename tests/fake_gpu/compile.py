"""The stand-in NVRTC's compiler: `compile.py LIBRARY OPTION... < SOURCE`.

The real NVRTC compiles the source for the oldest card that can run it and for sm_90, and its `ptxas` must find no
register to spill. Then the source is built for the host, where a misaligned access traps as it would on a card.
"""

import os
import re
import subprocess
import sys
from pathlib import Path


def compile_for_cards(source, options):
    from cuda.bindings import nvrtc

    for architecture in (89 if "e4m3x2" in source else 80, 90):
        words = [re.sub(r"sm_\d+", f"sm_{architecture}", option).encode() for option in options]
        words.append(b"--ptxas-options=--warn-on-spills")
        _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"tokenmill.cu", 0, [], [])
        (status,) = nvrtc.nvrtcCompileProgram(program, len(words), words)
        log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
        nvrtc.nvrtcGetProgramLog(program, log)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS or log.strip(b"\0 ") or not nvrtc.nvrtcGetCUBINSize(program)[1]:
            sys.exit(f"sm_{architecture}: {status}\n{log.decode()}")


def compile_for_host(source, options, library):
    macros = [option for option in options if option.startswith("-D")]
    expanded = subprocess.check_output(["g++", "-E", "-P", *macros, "-x", "c++", "-"], input=source, text=True)
    names = re.findall(r"__global__ void (?:__launch_bounds__\(\d+\)\s*)?(\w+)\(", expanded)
    source += "".join(f"\nLAUNCHER({name})" for name in names)
    flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE"]
    flags += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
    flags += ["-include", Path(__file__).with_name("gpu.h"), *macros]
    subprocess.run(["g++", *flags, "-o", library, "-x", "c++", "-"], input=source, text=True, check=True)


if __name__ == "__main__":
    library, *options = sys.argv[1:]
    source = sys.stdin.read()
    if os.environ.pop("LD_LIBRARY_PATH", None):
        # With it set, the stand-in would be found in place of the real compiler.
        sys.exit(subprocess.run([sys.executable, *sys.argv], input=source, text=True, env=os.environ).returncode)
    if not os.path.exists(library):
        compile_for_cards(source, options)
        compile_for_host(source, options, library)
