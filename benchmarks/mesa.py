"""Mesa's drivers for AMD and Intel, on a machine with neither.

A library that stands in for the kernel lets a driver start, report the limits of a chosen GPU and
compile for it. Submits are dropped, so results mean nothing. This needs Debian 12, apt and gcc,
but not root.
"""

import io
import os
import shutil
import subprocess
import sys
import tarfile
import urllib.request
from pathlib import Path

INTEL = ("skl", "tgl", "mtl", "dg2", "bmg")
AMD = ("polaris10", "renoir", "navi21", "navi31")

_SUITE = "bookworm-backports"  # Mesa 25.0, the first there that knows Battlemage
_PACKAGES = (
    "mesa-vulkan-drivers mesa-drm-shim libdrm2 libdrm-amdgpu1 libdrm-intel1 libdrm-common "
    "libdrm-dev libwayland-client0"
)
_LIBRARIES = Path("usr/lib/x86_64-linux-gnu")
_INTEL_SHIM = "libintel_noop_drm_shim.so"
_SOURCE_FOLDERS = ("include/", "src/intel/", "src/util/", "src/drm-shim/", "src/c11/")
_SOURCES = {
    "intel": "tools/intel_noop_drm_shim dev/intel_device_info dev/intel_hwconfig "
    "dev/i915/intel_device_info dev/intel_wa dev/absent",
    "drm-shim": "device drm_shim",
    "c11": "impl/threads_posix",
    "util": "anon_file futex hash_table log os_file os_misc ralloc set simple_mtx u_call_once "
    "u_debug u_printf u_process vma",
}
# What Mesa's own build would have found on Linux.
_FOUND = (
    "PTHREAD STRUCT_TIMESPEC ENDIAN_H LINUX_FUTEX_H MEMFD_CREATE SECURE_GETENV __BUILTIN_FFS "
    "__BUILTIN_FFSLL FUNC_ATTRIBUTE_VISIBILITY FUNC_ATTRIBUTE_PACKED"
)


def environment(gpu: str, folder: Path) -> dict[str, str]:
    """For a process that should see just that GPU. The first call fills `folder`."""
    root = folder.resolve() / "root"
    if not (root / _LIBRARIES / _INTEL_SHIM).exists():
        _set_up(folder.resolve(), root)
    driver, shim, choice = (
        ("intel", _INTEL_SHIM, "INTEL_STUB_GPU_PLATFORM")
        if gpu in INTEL
        else ("radeon", "libamdgpu_noop_drm_shim.so", "AMDGPU_GPU_ID")
    )
    manifest = str(root / f"usr/share/vulkan/icd.d/{driver}_icd.json")
    return os.environ | {
        choice: gpu,
        "LD_PRELOAD": str(root / _LIBRARIES / shim),
        "LD_LIBRARY_PATH": str(root / _LIBRARIES),
        "VK_DRIVER_FILES": manifest,
        "VK_ICD_FILENAMES": manifest,
        "NODEVICE_SELECT": "1",
        "MESA_SHADER_CACHE_DISABLE": "true",
    }


def _output(*command: object, cwd: Path | None = None) -> str:
    words = list(map(str, command))
    return subprocess.run(words, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def _set_up(folder: Path, root: Path) -> None:
    print(f"Setting up Mesa's drivers in {folder}", file=sys.stderr)
    apt = _private_apt(folder)
    _output(*apt, "download", *(f"{name}/{_SUITE}" for name in _PACKAGES.split()), cwd=folder)
    for package in folder.glob("*.deb"):
        _output("dpkg-deb", "--extract", package, root)
    # Debian builds the stand-in for AMD, but not the one for Intel.
    listing = _output(*apt, "source", "--print-uris", f"mesa/{_SUITE}")
    address = next(word.strip("'") for word in listing.split() if word.endswith("orig.tar.xz'"))
    _unpack_source(address, folder / "source")
    _build_intel_shim(folder / "source", root)
    shutil.rmtree(folder / "source")


def _private_apt(folder: Path) -> list[str]:
    """A command that knows only the backports, from the mirror that the system uses."""
    (folder / "lists/partial").mkdir(parents=True, exist_ok=True)
    mirrors = _output("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)")
    mirror = next(line for line in mirrors.split() if line.endswith("/debian/"))
    key = "[signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]"
    lines = (f"{kind} {key} {mirror} {_SUITE} main\n" for kind in ("deb", "deb-src"))
    (folder / "sources.list").write_text("".join(lines))
    settings = {
        "Dir::Etc::SourceList": folder / "sources.list",
        "Dir::Etc::SourceParts": "-",
        "Dir::State::Lists": folder / "lists",
        "Dir::Cache": folder,
        "APT::Sandbox::User": _output("id", "-un").strip(),
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    _output(*apt, "update")
    return apt


def _unpack_source(address: str, folder: Path) -> None:
    with urllib.request.urlopen(address) as reply:
        packed = io.BytesIO(reply.read())
    with tarfile.open(fileobj=packed) as archive:
        for member in archive:
            member.name = name = member.name.partition("/")[2]
            header = name.startswith("src/compiler/") and name.endswith(".h")
            if member.isfile() and (name.startswith(_SOURCE_FOLDERS) or header):
                archive.extract(member, folder, filter="data")


def _build_intel_shim(source: Path, root: Path) -> None:
    dev = source / "src/intel/dev"
    tables = "gen_wa_helpers.py", "mesa_defs.json", "intel_wa.h", "intel_wa.c"
    for command in (tables, ("intel_device_info_gen_h.py", "intel_device_info_gen.h")):
        _output(sys.executable, *command, cwd=dev)
    # The linker wants these two from parts of Mesa that the stand-in never runs.
    (dev / "absent.c").write_text(
        "unsigned long intel_debug;\n_Bool intel_device_info_from_json() { return 0; }\n"
    )
    includes = ["include", "src", "src/util", "src/intel", dev]
    includes += [root / "usr/include", root / "usr/include/libdrm"]
    defines = ["_GNU_SOURCE", "_FILE_OFFSET_BITS=64", "MAJOR_IN_SYSMACROS"]
    defines += ["USE_GCC_ATOMIC_BUILTINS", *(f"HAVE_{name}" for name in _FOUND.split())]
    _output(
        *("gcc", "-w", "-shared", "-fPIC", "-fvisibility=hidden", "-ffunction-sections"),
        *("-Wl,--gc-sections", "-o", root / _LIBRARIES / _INTEL_SHIM),
        *(f"-I{folder}" for folder in includes),
        *(f"-D{name}" for name in defines),
        *(f"src/{part}/{name}.c" for part, names in _SOURCES.items() for name in names.split()),
        cwd=source,
    )
