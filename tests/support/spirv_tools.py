"""Checks SPIR-V modules with spirv-val."""

import hashlib
import shutil
import subprocess

# Where it is missing, test_vulkan_validation.py fails, which is enough to fail the suite.
SPIRV_VAL = shutil.which("spirv-val")


def complaint(module):
    """What is wrong with a module, or an empty string."""
    command = [SPIRV_VAL, "--target-env", "vulkan1.1", "-"]
    result = subprocess.run(command, input=module, capture_output=True, timeout=60)
    return f"{result.returncode}: {result.stderr.decode()}" if result.returncode else ""


class Checker:
    """Stands in for the SPIR-V writer, and checks each distinct module once."""

    def __init__(self, write):
        self._write, self._seen = write, set()
        self.waiting = {}

    def write(self, shader, *arguments):
        module = self._write(shader, *arguments)
        if (digest := hashlib.sha256(module).digest()) not in self._seen:
            self._seen.add(digest)
            self.waiting[shader.key, digest] = module
        return module

    def check(self):
        modules, self.waiting = self.waiting if SPIRV_VAL else {}, {}
        faults = [f"{key}: {why}" for (key, _), m in modules.items() if (why := complaint(m))]
        assert not faults, "\n".join(faults)
