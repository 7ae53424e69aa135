"""Exports models, and runs them in headless Chromium."""

import itertools
import threading
from contextlib import contextmanager

import numpy as np

import texelrt
from benchmarks.browser import Browser, decoded, encoded
from texelrt.web.planning import in_browser
from texelrt.web.serving import Server

BACKENDS = ["webgpu", "webgl"]
LOAD = """async (folder, options) => {
  globalThis.model?.dispose();
  const { load } = await import(`/${folder}/texelrt.js`);
  globalThis.model = await load(`/${folder}/model.json`, options);
  return model.backend;
}"""
RUN = "async (feeds) => each(await model.run(each(feeds, decode)), encode)"


class Site:
    def __init__(self, root, url, browser):
        self.root, self.url, self.browser = root, url, browser
        self._numbers = itertools.count()

    def export(self, model, dims=None, **options):
        folder = self.root / f"export-{next(self._numbers)}"
        texelrt.export_web(model, folder, dims, **options)
        return folder

    def load(self, folder, backend="auto", **options):
        return self.browser.call(LOAD, folder.name, {"backend": backend, **options})

    def open(self, model, backend, dims=None, **options):
        folder = self.export(model, dims, backends=[backend], **options)
        assert self.load(folder, backend) == backend
        return folder

    def run(self, feeds):
        """The outputs, in the types that JavaScript has."""
        arrays = {name: np.asarray(x).astype(in_browser(x.dtype)) for name, x in feeds.items()}
        results = self.browser.call(RUN, encoded(arrays))
        return {name: decoded(value) for name, value in results.items()}

    def reset(self):
        self.browser.visit(f"{self.url}blank.html")
        self.browser.console.clear()


@contextmanager
def open_site(root):
    (root / "blank.html").write_text("<!doctype html><title>blank</title>")
    with Server(root) as server, Browser() as browser:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            site = Site(root, server.url, browser)
            site.reset()
            yield site
        finally:
            server.shutdown()
