"""Checks fragment shaders with glslang."""

import shutil
import subprocess

# Where it is missing, backends/test_gl.py fails, which is enough to fail the suite.
GLSLANG = shutil.which("glslangValidator")
_AT_ONCE = 500


def complaints(sources, folder):
    """What glslang says against these, each under the version that it declares; or nothing."""
    names = [f"{at}.frag" for at in range(len(sources))]
    for name, source in zip(names, sources, strict=True):
        (folder / name).write_text(source)
    results = [
        subprocess.run(
            [GLSLANG, *names[at : at + _AT_ONCE]], cwd=folder, capture_output=True, text=True
        )
        for at in range(0, len(names), _AT_ONCE)
    ]
    return "".join(f"in {folder}:\n{r.stdout}" for r in results if r.returncode)
