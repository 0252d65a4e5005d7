"""A notebook, executed by a real kernel. With rich installed, Lightning's bar takes over stdout there."""

import os

import nbformat
from nbclient import NotebookClient

from tests.helpers import ROOT

SETUP = """
import lightning.pytorch as pl
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning_gpustats import GPUStatsMonitor

monitor = GPUStatsMonitor()
"""
FIT = """
trainer = pl.Trainer(max_epochs=2, log_every_n_steps=10, callbacks=[monitor{}])
trainer.fit(BoringModel())
"""
FITS = [FIT.format("")] * 4 + [FIT.format(", pl.callbacks.RichProgressBar()")] * 2


def printed(cell):
    return "".join(
        output.get("text") or output.get("data", {}).get("text/plain", "") for output in cell.outputs
    )


def test_several_fits_and_the_summary_as_a_cells_value(tmp_path):
    os.environ.update(
        PYTHONPATH=str(ROOT),
        CUDA_VISIBLE_DEVICES="",
        IPYTHONDIR=str(tmp_path / "ipython"),
        JUPYTER_RUNTIME_DIR=str(tmp_path / "jupyter"),
    )
    sources = [SETUP, *FITS, "trainer.test(BoringModel());", *FITS[:1], "monitor.summary"]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
    # Now and then the client notices that a cell has ended only at its timeout, so that is kept short.
    NotebookClient(notebook, timeout=90, kernel_name="python3").execute()

    fits = [cell for cell in notebook.cells if ".fit(" in cell.source]
    assert [printed(cell).count("gpustats.json") for cell in fits] == [1] * 7
    assert not [cell for cell in notebook.cells if "Error" in printed(cell)]
    (shown,) = notebook.cells[-1].outputs
    assert {"text/html", "text/plain"} <= shown.data.keys()
    assert "128 steps" in shown.data["text/plain"]
