"""Sets up .venv and drivers, then runs the demo or the tests. It needs only Python.

python scripts/dev.py demo [arguments for `texelrt demo`]
python scripts/dev.py test [arguments for pytest; with any, the lint checks are left out]
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes.util import find_library
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV, DRIVERS = ROOT / ".venv", ROOT / ".drivers"
NEWER_LIBRARIES = DRIVERS / "newer-libraries"
BIN = VENV / ("Scripts" if os.name == "nt" else "bin")
# Unlike Debian 12's, this lavapipe has cooperative matrices, so the matrix kernels are tested.
CONDA_PACKAGES = ["mesa-lavapipe>=26", "vulkan-validation-layers", "spirv-tools", "glslang"]
LAYER = "vulkan/explicit_layer.d/VkLayer_khronos_validation.json"


def say(message):
    print(f"==> {message}", flush=True)


def succeeds(*command, env=None):
    return subprocess.run([str(part) for part in command], cwd=ROOT, env=env).returncode == 0


def apt_install(what, packages):
    """Installs on Debian and Ubuntu. A failure is reported, and what follows does without."""
    if not shutil.which("apt-get"):
        say(f"Found no {what}; install that with your system's package manager")
        return
    say(f"Found no {what}; installing {' '.join(packages)} with apt-get")
    sudo = [] if os.geteuid() == 0 or not shutil.which("sudo") else ["sudo"]
    apt = [*sudo, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
    succeeds(*apt, "update")  # one broken source fails this, while the rest still serve
    if not succeeds(*apt, "install", "-y", "--no-install-recommends", *packages):
        say(f"That failed. As root, run: apt-get install {' '.join(packages)}")


def system_has(pattern):
    return any(any(Path(top).glob(pattern)) for top in ("/etc", "/usr/share", "/usr/local/share"))


def set_up_drivers():
    """Mesa's packages hold the open GPU drivers, and software ones for machines with no GPU."""
    chosen = os.environ.get("VK_ICD_FILENAMES") or os.environ.get("VK_DRIVER_FILES")
    if not (find_library("vulkan") and (chosen or system_has("vulkan/icd.d/*.json"))):
        apt_install("Vulkan driver", ["libvulkan1", "mesa-vulkan-drivers"])
    if not (find_library("EGL") and find_library("GLESv2") and system_has("glvnd/egl_vendor.d/*")):
        apt_install("GL ES driver", ["libegl1", "libegl-mesa0", "libgles2", "libgl1-mesa-dri"])


def set_up_venv():
    if not shutil.which("pip", path=BIN):
        if not find_spec("ensurepip"):  # Debian and Ubuntu ship it apart from Python
            apt_install("venv module", [f"python3.{sys.version_info.minor}-venv"])
        if not succeeds(sys.executable, "-m", "venv", VENV):
            sys.exit(f"Could not create {VENV}")


def set_up_python(extra):
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)).hexdigest()
    stamp = VENV / f"texelrt-{extra}.stamp"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    say(f"Installing texelrt[{extra}] into {VENV}")
    pip = [BIN / "python", "-m", "pip", "--disable-pip-version-check"]
    if not succeeds(*pip, "install", "--quiet", "--no-compile", "--editable", f".[{extra}]"):
        sys.exit("pip failed; its message is above")
    stamp.write_text(wanted)


def set_up_conda_tools():
    """Returns whether .drivers holds conda-forge's packages."""
    stamp, wanted = DRIVERS / "texelrt.stamp", f"{DRIVERS} {CONDA_PACKAGES}"
    if stamp.exists() and stamp.read_text() == wanted:
        return True
    if not shutil.which("micromamba"):
        return False
    say(f"Installing {' '.join(CONDA_PACKAGES)} from conda-forge into {DRIVERS}")
    create = ["micromamba", "create", "--yes", "--quiet", "--prefix", DRIVERS]
    if not succeeds(*create, "--override-channels", "-c", "conda-forge", *CONDA_PACKAGES):
        sys.exit("micromamba failed; its message is above")
    # The manifest names its library without a folder, which the system's loader would not find.
    path = DRIVERS / "share" / LAYER
    manifest = json.loads(path.read_text())
    manifest["layer"]["library_path"] = str(DRIVERS / "lib" / manifest["layer"]["library_path"])
    path.unlink()  # it may be a hard link into micromamba's cache
    path.write_text(json.dumps(manifest))
    # The layer and lavapipe need newer libraries than those that NumPy or the system's GL would
    # load first. Only these go on the path: the rest of conda's would hide the system's drivers.
    shutil.rmtree(NEWER_LIBRARIES, ignore_errors=True)
    NEWER_LIBRARIES.mkdir()
    for pattern in ("libstdc++.so.6", "libgcc_s.so.1", "libxcb*.so.?", "libdrm.so.2"):
        for library in (DRIVERS / "lib").glob(pattern):
            (NEWER_LIBRARIES / library.name).symlink_to(library)
    stamp.write_text(wanted)
    return True


def set_up_shader_tools():
    """Returns the environment for pytest. A driver that the caller chose stays chosen."""
    env = dict(os.environ)
    if set_up_conda_tools():
        env["PATH"] = f"{DRIVERS / 'bin'}{os.pathsep}{env['PATH']}"
        env["VK_LAYER_PATH"] = str((DRIVERS / "share" / LAYER).parent)
        libraries = [str(NEWER_LIBRARIES), env.get("LD_LIBRARY_PATH")]
        env["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, libraries))
        if "VK_DRIVER_FILES" not in env:
            lavapipe = next(DRIVERS.glob("share/vulkan/icd.d/lvp_icd*.json"))
            env.setdefault("VK_ICD_FILENAMES", str(lavapipe))
    elif not (shutil.which("spirv-val") and shutil.which("glslangValidator") and system_has(LAYER)):
        apt_install(
            "shader validators", ["spirv-tools", "glslang-tools", "vulkan-validationlayers"]
        )
    if not shutil.which("spirv-cross", path=env["PATH"]):
        apt_install("shader translator", ["spirv-cross"])
    return env


def set_up_browser():
    """Chromium runs the exported models, and Node checks the player's source."""
    if not (shutil.which("chromium") or shutil.which("google-chrome")):
        apt_install("Chromium", ["chromium", "fonts-dejavu-core"])
    if not shutil.which("npm"):
        apt_install("Node", ["nodejs", "npm"])
    stamp, wanted = ROOT / "node_modules" / "texelrt.stamp", (ROOT / "package.json").read_text()
    if (npm := shutil.which("npm")) and not (stamp.exists() and stamp.read_text() == wanted):
        say("Installing TypeScript, ESLint and Prettier into node_modules")
        quiet = "--silent", "--no-audit", "--no-fund"
        if not succeeds(npm, "install", "--no-package-lock", "--ignore-scripts", *quiet):
            sys.exit("npm failed; its message is above")
        stamp.write_text(wanted)


def demo(arguments):
    set_up_venv()
    set_up_python("demo")
    if sys.platform == "linux":
        set_up_drivers()
    return 0 if succeeds(BIN / "texelrt", "demo", *arguments) else 1


def set_up_tests():
    """Returns their environment. pip and the other installers each keep one core busy."""
    set_up_venv()
    env = dict(os.environ)
    with ThreadPoolExecutor() as pool:
        pip = pool.submit(set_up_python, "dev")
        if sys.platform == "linux":
            set_up_drivers()
            env = set_up_shader_tools()
        set_up_browser()
        pip.result()
    return env


def test(arguments):
    env = set_up_tests()
    env["PATH"] = f"{BIN}{os.pathsep}{env['PATH']}"
    # Tests start many processes, and one that finds no bytecode compiles PyTorch's source again.
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    env.setdefault("PYTHONPYCACHEPREFIX", str(VENV / "bytecode"))
    lint = [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"]]
    lint.append(["npm", "run", "--silent", "check"])
    workers = ["-n", "2", "--dist", "worksteal"]
    failed = []
    for tool, *rest in [*([] if arguments else lint), ["pytest", *workers, *arguments]]:
        name = " ".join([tool, *rest])
        say(name)
        program = shutil.which(tool, path=env["PATH"])
        if not (program and succeeds(program, *rest, env=env)):
            failed.append(name)
    say(f"Failed: {'; '.join(failed)}" if failed else "All passed")
    return 1 if failed else 0


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036 - this script is what an old Python meets first
        sys.exit(f"texelrt needs Python 3.11 or later, and this is {sys.version.split()[0]}")
    command = {"demo": demo, "test": test}.get(sys.argv[1] if sys.argv[1:] else "")
    sys.exit(command(sys.argv[2:]) if command else __doc__)
