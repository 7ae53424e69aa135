import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import texelrt

SOURCE = str(Path(texelrt.__file__).parents[1])
EXEC = [sys.executable, "-m", "texelrt", "exec"]
PROGRAM = """
import importlib.metadata, multiprocessing, sys

def work(path):
    assert importlib.metadata.version("onnxruntime")
    from onnxruntime import InferenceSession
    session = InferenceSession(path)
    return [session.run(None, {"x": [[1.0, 2.0]]})[0].tolist() for _ in range(2)][0]

if __name__ == "__main__":
    import sitecustomize
    print(sitecustomize.MINE, "numpy" in sys.modules)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.map(work, sys.argv[2:]))
    sys.exit(7)
"""
# Counts its signals, and ends by the default action of the last.
PATIENT = """
import os, signal, time
signal.signal(signal.SIGINT, lambda *_: os.write(1, b"interrupted\\n"))
print("ready", flush=True)
time.sleep(60)
"""


def run(folder, *arguments):
    (folder / "site").mkdir()
    (folder / "site" / "sitecustomize.py").write_text("MINE = 'mine'")
    (folder / "program.py").write_text(PROGRAM)
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(folder / "site"), SOURCE])}
    return subprocess.run([*EXEC, *arguments], cwd=folder, env=env, capture_output=True, text=True)


def test_a_program_and_its_children_run_unmodified(model, classifier):
    command = [sys.executable, "program.py", "--strict", "model.onnx", "classifier.onnx"]
    result = run(model.parent, "--flag", "cpu_forward=false", "--", *command)
    assert (result.returncode, result.stdout) == (7, "mine False\n[[[9.0, 12.0, 15.0]], [4]]\n")
    *_, heading, first, second = (" ".join(line.split()) for line in result.stderr.splitlines())
    assert heading == "Model Ran on Runs Remark"
    assert first.startswith("classifier.onnx onnxruntime 2 ") and "LinearClassifier" in first
    assert second.startswith("model.onnx ") and second.endswith("(vulkan) 2")


def test_onnxruntime_need_not_be_installed(model):
    """A folder of links to all the other packages stands for such an environment."""
    packages = Path(pytest.__file__).parents[1]
    (others := model.parent / "others").mkdir()
    for path in packages.iterdir():
        if not path.name.startswith("onnxruntime") and path.suffix != ".pth":
            (others / path.name).symlink_to(path)
    start = f"import sys; sys.path[sys.path.index({str(packages)!r})] = {str(others)!r}\n"
    code = "import onnxruntime as ort, program\n"
    code += "print(ort.capi._pybind_state.get_build_info(), program.work('model.onnx'))"
    result = run(model.parent, "--strict", sys.executable, "-c", start + code)
    assert result.stdout == "texelrt [[9.0, 12.0, 15.0]]\n", result.stderr


def test_signals_reach_the_command_once_and_its_death_is_ours():
    keyboard, terminal = pty.openpty()
    take_terminal = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    command = [sys.executable, "-c", take_terminal, *EXEC, sys.executable, "-c", PATIENT]
    with subprocess.Popen(
        command, stdin=terminal, env={**os.environ, "PYTHONPATH": SOURCE}
    ) as ours:
        os.close(terminal)
        with open(keyboard, "rb") as screen:
            assert b"ready" in screen.readline()
            os.write(keyboard, b"\x03")
            assert b"interrupted" in screen.readline()
            ours.send_signal(signal.SIGINT)
            assert b"interrupted" in screen.readline()
            ours.terminate()
            assert b"opened no model" in screen.readline()
            assert ours.wait() == -signal.SIGTERM


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [(["no-such-program"], 127, "cannot run"), (["--backend", "vulcan", "true"], 1, "'vulkan'")],
)
def test_mistakes_are_named(tmp_path, arguments, status, words):
    result = run(tmp_path, *arguments)
    assert result.returncode == status and words in result.stderr
