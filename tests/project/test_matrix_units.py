"""lavapipe reads its width of vector once, so the tests that need another get a process."""

import subprocess
import sys


def test_the_marked_tests_pass_on_matrix_units(pytestconfig):
    command = [sys.executable, "-m", "pytest", "-q", "--matrix-units", "-p", "no:cacheprovider"]
    command += ["-m", "matrix_units and not models", "-k", "not f32 and not webgpu and not [gl"]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
