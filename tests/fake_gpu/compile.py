"""The stand-in NVRTC's compiler: `compile.py LIBRARY OPTION... < SOURCE`.

The real NVRTC compiles the source for the oldest card that can run it and for sm_90. Its `ptxas` must find no register
to spill, and no `wgmma` to serialize. Then the source is built for the host, where a misaligned access traps as it
would on a card.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

KERNEL = re.compile(r"__global__ void (?:__launch_bounds__\(.*?\)\s*)?(?:__cluster_dims__\((\d).*?\)\s*)?(\w+)\(")


def is_for_hopper(options):
    return "--gpu-architecture=sm_90a" in options


def compile_for_cards(source, options):
    from cuda.bindings import nvrtc

    for architecture in ["90a"] if is_for_hopper(options) else [89 if "e4m3x2" in source else 80, 90]:
        words = [re.sub(r"sm_\w+", f"sm_{architecture}", option).encode() for option in options]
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
    source += "".join(f"\nLAUNCHER({name}, {cluster or 1})" for cluster, name in KERNEL.findall(expanded))
    flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE"]
    flags += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
    flags += ["-Wno-psabi", *macros]
    for header in ["gpu.h", "hopper.h"] if is_for_hopper(options) else ["gpu.h"]:
        flags += ["-include", Path(__file__).with_name(header)]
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
