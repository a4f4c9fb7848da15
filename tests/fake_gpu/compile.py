"""The stand-in NVRTC's compiler: `compile.py LIBRARY OPTION... < SOURCE`.

The real NVRTC compiles the source for the oldest card that can run it and for sm_90. Its `ptxas` must find no register
to spill, and no `wgmma` to serialize. An old NVRTC must take the source too. Then it is built for the host, where a
misaligned access traps as it would on a card.
"""

import ctypes
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

WHEELS = Path(sysconfig.get_path("purelib")) / "nvidia"
KERNEL = re.compile(r"__global__ void (?:__launch_bounds__\(.*?\)\s*)?(?:__cluster_dims__\((\d).*?\)\s*)?(\w+)\(")


def is_for_hopper(options):
    return "--gpu-architecture=sm_90a" in options


def compile_with(wheel, source, options):
    """Whether that wheel's NVRTC makes machine code of the source, and what it has to say."""
    # NVRTC opens its builtins by name, so they come before it.
    for name in ("libnvrtc-builtins.so.*", "libnvrtc.so.*"):
        nvrtc = ctypes.CDLL(str(next((WHEELS / wheel / "lib").glob(name))))
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"tokenmill.cu", 0, None, None)
    words = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
    status = nvrtc.nvrtcCompileProgram(program, len(options), words)
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    code_size = ctypes.c_size_t()
    nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(code_size))
    return status == 0 and code_size.value > 0, log.value.decode().strip()


def compile_for_cards(source, options):
    for architecture in ["90a"] if is_for_hopper(options) else [90, 89 if "e4m3x2" in source else 80]:
        words = [re.sub(r"sm_\w+", f"sm_{architecture}", option) for option in options]
        is_compiled, log = compile_with("cu13", source, [*words, "--ptxas-options=--warn-on-spills"])
        if not is_compiled or log:
            sys.exit(f"sm_{architecture}: {log}")
    is_compiled, log = compile_with("cuda_nvrtc", source, words)
    if not is_compiled:
        sys.exit(f"NVRTC 12: {log}")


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
