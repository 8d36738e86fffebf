import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import opmatrix
from opmatrix.system.errors import OpmatrixWarning
from tests.usage.helpers import cosine, counts

pytestmark = pytest.mark.filterwarnings("ignore:Threads that began", "ignore:This process .* is multi-threaded")
needs_fork = pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="no fork here")


def test_threads_are_followed(db):
    with opmatrix.trace(db), ThreadPoolExecutor(4) as pool:
        list(pool.map(cosine, range(400)))
    assert counts(db)["torch.Tensor.cos"] == counts(db, "aten")["aten::cos"] == 400


def test_a_thread_from_before_is_named(db):
    with ThreadPoolExecutor(1, thread_name_prefix="0-early") as pool:
        pool.submit(int).result()
        with pytest.warns(OpmatrixWarning, match="0-early"), opmatrix.trace(db):
            pool.submit(cosine).result()
    assert counts(db) == {}


def test_traces_in_two_threads_keep_apart(db):
    both_open = threading.Barrier(2, timeout=60)

    def work(label, function):
        with opmatrix.trace(db, label):
            both_open.wait()
            function(1)
            both_open.wait()

    start = threading.Thread.start
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, ["a", "b"], [torch.ones, torch.zeros]))
    assert (counts(db, label="a"), counts(db, label="b")) == ({"torch.ones": 1}, {"torch.zeros": 1})
    assert threading.Thread.start is start


@pytest.mark.parametrize("method", [pytest.param("fork", marks=needs_fork), "spawn"])
def test_a_pool_that_ends_its_workers_loses_nothing_and_repeats_nothing(db, method):
    with opmatrix.trace(db, "pool"):
        torch.zeros(1)
        with multiprocessing.get_context(method).Pool(1) as pool:
            pool.map(cosine, range(6))
    assert counts(db, label="pool") == {"torch.zeros": 1, "torch.ones": 6, "torch.Tensor.cos": 6}


@needs_fork
def test_data_loader_workers(db):
    loader = torch.utils.data.DataLoader(range(6), num_workers=2, collate_fn=cosine, multiprocessing_context="fork")
    with opmatrix.trace(db):
        list(loader)
    assert counts(db)["torch.Tensor.cos"] == 6


@needs_fork
def test_persistent_data_loader_workers_that_are_terminated(db):
    options = {"collate_fn": cosine, "multiprocessing_context": "fork", "persistent_workers": True}
    loader, others = torch.utils.data.DataLoader(range(6), num_workers=1, **options), multiprocessing.active_children()
    with opmatrix.trace(db):
        list(loader)
    (worker,) = set(multiprocessing.active_children()) - set(others)
    worker.terminate()  # as Python does at exit
    worker.join()
    assert (worker.exitcode, counts(db)["torch.Tensor.cos"]) == (0, 6)


def test_another_python_is_mentioned(db):
    with pytest.warns(OpmatrixWarning, match="another Python"), opmatrix.trace(db):
        subprocess.run([sys.executable, "-S", "-c", ""], check=True)
