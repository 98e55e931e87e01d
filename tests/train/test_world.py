import nturl2path

import pytest
import torch

from qatsync.train import world


@pytest.mark.parametrize(
    ("built", "workers", "backend"), [(True, 2, "nccl"), (True, 3, "gloo"), (False, 2, "gloo")]
)
def test_nccl_needs_a_build_with_it_and_a_gpu_for_each_worker(monkeypatch, built, workers, backend):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: built)
    place = world.Placement(0, workers, 0, workers)
    assert world.backend_for(torch.device("cuda", 0), place) == backend


@pytest.mark.parametrize("url", ["file:///C:/my%20runs/store", "file://C:/my runs/store"])
def test_a_file_url_names_a_windows_path(monkeypatch, url):
    with monkeypatch.context() as patch:
        patch.setattr(world.sys, "platform", "win32")
        patch.setattr(world, "url2pathname", nturl2path.url2pathname)
        path = world._file_of(url)
    assert path == r"C:\my runs\store"
