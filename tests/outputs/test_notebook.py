"""Findings in a real Jupyter kernel."""

import pickle
import sys
from html import escape

import torch
from jupyter_client.manager import KernelManager
from net import Net
from support import fit

from lightning_gradwatch import Finding, Location, Severity

CELLS = [
    f"import sys; sys.path += {sys.path!r}\nfrom support import Net, fit",
    "class Model(Net):\n    def forward(self, x):\n        return self.head(self.encoder(x).detach())",
    "watch = fit(Model(), steps=3)",
    "watch.findings",
    "watch.findings[0]",
    "str(watch.findings[0].location)",
]


def test_findings_render_and_name_their_cell(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    kernel, messages = KernelManager(ip="127.0.0.1", connection_file=str(tmp_path / "kernel.json")), []
    kernel.start_kernel()
    client = kernel.client()
    try:
        client.start_channels()
        client.wait_for_ready(timeout=100)
        for cell in CELLS:
            reply = client.execute_interactive(cell, output_hook=messages.append, timeout=200)
            assert reply["content"]["status"] == "ok", reply["content"]
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    every, one, place = (message["content"]["data"] for message in messages if message["msg_type"] == "execute_result")
    assert every["text/html"] == one["text/html"]
    assert "Cell In[2]:3 in forward\n    3 | return self.head(self.encoder(x).detach())" in one["text/html"]
    assert place["text/plain"] == "'Cell In[2]:3'"


def test_names_stay_text_and_the_findings_stay_a_list():
    markup, module = "<img src=x onerror=alert(1)>", Net()
    module.add_module(markup, torch.nn.Linear(1, 1))
    findings = fit(module).findings
    assert (escape(markup) in findings._repr_html_(), "<img" in findings._repr_html_()) == (True, False)
    assert pickle.loads(pickle.dumps(findings)) == [*findings]
    assert "No findings" in fit(Net(), steps=2).findings._repr_html_()


def test_the_cell_is_stored():
    place = Location("1234.py", 3, cell="Cell In[2]")
    finding = Finding("no_grad", Severity.ERROR, (), 0, "message", "cause", "help", place)
    assert str(Finding.from_dict(finding.to_dict()).location) == "Cell In[2]:3"
