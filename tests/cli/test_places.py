"""Reports lie outside what is uploaded, and the commands find them by the folder that the user knows."""

import os
from glob import glob

import pytest

from lightning_gpustats import watch
from lightning_gpustats._cli.main import main
from lightning_gpustats._outputs import files, locations


@pytest.mark.parametrize(
    ("place", "asked_for", "name"),
    [
        (lambda: locations.hidden_in("runs/a"), ["runs/a", "runs", "."], "runs/a"),
        (lambda: locations.beside("runs/a"), ["runs/a", "runs/a/", "runs", "."], "runs/a"),
        (lambda: locations.beside("runs/a", "trial"), ["runs/a/trial", "runs/a", "."], "runs/a/trial"),
        (lambda: locations.beside("runs/a", "b/c"), ["runs/a/b/c", "runs/a/b"], "runs/a/b/c"),
        (lambda: locations.beside("."), ["."], "."),
    ],
)
def test_a_report_is_found_from_the_users_folder(gpu, place, asked_for, name):
    with watch(log_dir=place()) as monitor:
        for _ in monitor.batches(range(30)):
            gpu.launch(0.1)
    for folder in asked_for:
        (found,) = files.find(folder, is_deep=True)
        assert (found.name, os.path.isfile(found.shown_path)) == (name, True)
        assert files.read(folder) == monitor.summary


def test_a_link_and_a_wildcard_find_each_run_once(gpu):
    for name in "ab":
        os.makedirs(f"runs/{name}")
        with watch(device="cuda", log_dir=locations.beside(f"runs/{name}")) as monitor:
            for _ in monitor.batches(range(60)):
                gpu.launch(0.1)
                gpu.wait()
    assert main(["compare", *glob("runs/*"), "--fail-above", "10"]) == 0
    os.symlink("runs/b", "latest")
    assert files.read("latest") == monitor.summary
