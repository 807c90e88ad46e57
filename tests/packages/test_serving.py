"""A loaded package, among files that change, forks, and arguments that share memory."""

import os
import pathlib
import shutil
import stat
import struct

import numpy as np
import pytest
import torch
from torch import nn

import lazuli
import lazuli_runtime
from _lazuli import _C
from support.compare import assert_same, run_python

pytestmark = pytest.mark.usefixtures("without_gradients")


class Summing(nn.Module):
    """It has a packed weight, a large table and state."""

    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(9000, 64), nn.Linear(64, 64)
        self.register_buffer("total", torch.randn(8, 64))

    def forward(self, ids):
        return self.total.add_(self.layer(self.table(ids))) * 1


def is_in_use(path):
    opened = [os.path.realpath(link) for link in pathlib.Path("/proc/self/fd").iterdir()]
    return str(path) in opened or str(path) in pathlib.Path("/proc/self/maps").read_text()


def test_nothing_that_happens_to_its_file_changes_a_loaded_package(packaged, path):
    model, ids, other = Summing(), torch.arange(8) * 1000, path.with_name("other")
    lazuli.package(Summing(), [(ids,)], other)
    loaded, wanted = packaged(model, (ids,)), model(ids)
    assert not is_in_use(path)
    for change in (shutil.copyfile, lambda _, to: os.truncate(to, 0), os.replace):
        change(other, path)
        loaded.reset()
        assert_same([loaded(ids), loaded.new_instance()(ids)], [wanted, wanted])


def test_a_mapped_package_may_be_replaced(packaged, path):
    first, second, ids = Summing(), Summing(), torch.arange(8) * 1000
    lazuli.package(first, [(ids,)], path)
    with lazuli.load(path, map=True) as mapped, lazuli_runtime.load(path, map=True) as plain:
        assert is_in_use(path)
        assert_same(packaged(second, (ids,))(ids), second(ids))
        assert_same([mapped(ids), torch.from_numpy(plain(ids.numpy()))], [first(ids)] * 2)
    assert not is_in_use(path)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o400, 0o666, 0o755])
def test_a_replaced_package_keeps_its_permissions(mode, path, monkeypatch):
    path.touch()
    path.chmod(mode)
    if os.getuid() == 0:
        os.chown(path, 12, 34)
    link, old = path.with_name("link"), path.stat()
    link.symlink_to(path)

    def package_writer(descriptor, *rest):
        result = write(descriptor, *rest)
        modes.append(stat.S_IMODE(os.fstat(descriptor).st_mode))
        return result

    write, modes = _C.package_writer, []
    monkeypatch.setattr(_C, "package_writer", package_writer)
    lazuli.package(torch.sin, [(torch.ones(1),)], link)
    assert modes == [0o600]
    new = path.stat()
    assert (new.st_mode, new.st_uid, new.st_gid) == (old.st_mode, old.st_uid, old.st_gid)
    assert link.is_symlink() and new.st_size > 0


def test_a_new_package_follows_the_umask(path):
    lazuli.package(torch.sin, [(torch.ones(1),)], path)
    path.with_name("plain").touch()
    assert path.stat().st_mode == path.with_name("plain").stat().st_mode


def access_list(reader):
    """As Linux stores u::rw, u:READER:r, g::-, m::r, o::-."""
    entries = [(1, 6, -1), (2, 4, reader), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def test_a_replaced_package_keeps_its_access_list(path):
    name = "system.posix_acl_access"
    path.touch(0o640)
    os.setxattr(path.parent, "system.posix_acl_default", access_list(56))
    lazuli.package(torch.sin, [(torch.ones(1),)], path)
    assert name not in os.listxattr(path)
    os.setxattr(path, name, access_list(78))
    lazuli.package(torch.sin, [(torch.ones(1),)], path)
    assert os.getxattr(path, name) == access_list(78)


def test_a_child_uses_packages_whatever_other_threads_were_doing(path):
    layer, counts = nn.Linear(256, 256), torch.zeros(2, 1000)

    def function(x):
        counts[0].add_(1)
        for _ in range(8):
            x = layer(x + counts[0, 0] * 0)
        counts[1].add_(1 + x[0, 0] * 0)
        return x, counts * 1

    lazuli.package(function, [(torch.ones(128, 256),)], path, threads=2)
    printed = run_python(f"""
        import os, signal, threading, time
        import numpy as np
        from lazuli_runtime import inspect, load

        path, x, done = {str(path)!r}, np.ones((128, 256), np.float32), threading.Event()
        model = load(path, threads=2)
        wanted = model(x)[0]

        def repeat(work):
            while not done.is_set():
                work()

        def use(loaded):
            with loaded:
                y, counts = loaded(x)
            return np.array_equal(y, wanted) and counts.min() == counts.max()

        for work in (lambda: model(x), lambda: use(model.new_instance()), lambda: use(load(path)),
                     lambda: inspect(path)):
            threading.Thread(target=repeat, args=(work,)).start()
        for _ in range(12):
            time.sleep(0.003)
            if os.fork() == 0:
                signal.alarm(30)
                os._exit(not all(map(use, (model.new_instance(), load(path), model))))
            print(os.wait()[1])
        done.set()
    """)
    assert printed.split() == ["0"] * 12


def adds(a, b):
    return a.add_(1) + b


@pytest.mark.parametrize("kind", ["cpu", "lazuli", "numpy"])
def test_a_written_argument_is_refused_just_when_it_shares_an_element(kind, path):
    lazuli.package(adds, [(torch.zeros(2, 3), torch.zeros(2, 3))], path)
    loaded = (lazuli_runtime if kind == "numpy" else lazuli).load(path)
    random, verdicts = np.random.default_rng(0), []
    while len(verdicts) < 150:
        layouts = [((2, 3), random.integers(0, 7, 2).tolist(), random.integers(5)) for _ in "ab"]
        wanted = torch.arange(24.0)
        a, b = (wanted.as_strided(*layout) for layout in layouts)
        whole = wanted.to("lazuli" if kind == "lazuli" else "cpu", copy=True)
        given = [whole.as_strided(*layout) for layout in layouts]
        if kind == "numpy":  # It also has negative strides.
            given = [x.numpy()[::-1] for x in given]
        written = set(a.flatten().tolist())
        verdicts.append(len(written) < 6 or not written.isdisjoint(b.flatten().tolist()))
        if verdicts[-1]:
            with pytest.raises(ValueError, match="overlap"):
                loaded(*given)
        else:
            got = torch.as_tensor(loaded(*given))
            assert_same(got.flip(0) if kind == "numpy" else got, adds(a, b), 0)
        assert_same(whole.cpu(), wanted, 0)
    assert 10 < sum(verdicts) < 140


def test_fields_of_one_structured_array_are_apart(path):
    lazuli.package(adds, [(torch.zeros(3), torch.zeros(3))], path)
    loaded, rows = lazuli_runtime.load(path), np.ones(3, "f4, u1, f4")
    assert loaded(rows["f0"], rows["f2"]).tolist() == [3] * 3
    with pytest.raises(ValueError, match="a and b overlap"):
        loaded(rows["f0"], rows["f0"][::-1])
    assert rows.tolist() == [(2, 1, 1)] * 3
