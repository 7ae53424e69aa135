"""An export's index.html, as a visitor uses it."""

import json

import numpy as np
from onnx import helper
from PIL import Image
from support.gpu_tools import model_of

NAME = "<img src=x onerror=document.title='run'>"


def pick(browser, path):
    root = browser.send("DOM.getDocument")["root"]["nodeId"]
    picker = browser.send("DOM.querySelector", nodeId=root, selector="input[type=file]")
    browser.send("DOM.setFileInputFiles", files=[str(path)], **picker)


def press_run(browser):
    browser.call("() => run.click()")
    browser.until("!run.disabled")
    return browser.call("() => error.textContent || outputs.innerText")


def test_it_runs_random_values_and_files_and_keeps_names_as_text(site, tmp_path):
    node = helper.make_node("ReduceMean", [NAME], [f"{NAME}!"], axes=[0, 2, 3], keepdims=0)
    feeds, shapes = {NAME: np.zeros(1, "f")}, {NAME: ("<b>", 3, 2, 2)}
    model = model_of([node], feeds, node.output, opset=17, shapes=shapes)
    model.graph.name, browser = NAME, site.browser
    browser.visit(f"{site.url}{site.export(model, {'<b>': (1, 4)}).name}/?backend=webgl")
    browser.until("!main.hidden || !error.hidden")
    assert f"{NAME}!\n\nfloat32 [3]" in press_run(browser)
    text = browser.call("() => document.body.innerText")
    assert all(part in text for part in (NAME, "<b>", "On WebGL 2", "Ran in", "reducemean"))
    assert browser.call("() => document.querySelectorAll('img, b').length") == 0

    x = np.broadcast_to(np.array([1, 2, 7.5])[:, None, None], (2, 3, 2, 2))
    np.save(tmp_path / "x.npy", x.copy())
    np.save(tmp_path / "flat.npy", np.zeros(5))
    (tmp_path / "x.json").write_text(json.dumps((-x).tolist()))
    (tmp_path / "broken.png").write_text("no picture")
    Image.new("RGB", (9, 5), (255, 0, 51)).save(tmp_path / "x.png")
    for name, shown in [
        ("x.npy", "1, 2, 7.500"),
        ("flat.npy", "takes the shape"),
        ("x.json", "-1, -2, -7.500"),
        ("broken.png", "cannot read broken.png"),
        ("x.png", "1, 0, 0.2000"),
    ]:
        pick(browser, tmp_path / name)
        assert shown in press_run(browser)
