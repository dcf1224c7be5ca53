"""`kf.stream`, with the safetensors package as the oracle."""

import gc
import os
import threading

import kvferry as kf
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file
from support import eventually, numbered, run_script

MIB = 1 << 20
WEIGHTS = {f"layers.{n}.weight": numbered((n % 7 + 1, 9000), np.float32) + n for n in range(40)}
WEIGHTS |= {"ids": np.array([4, -1]), "scalar": np.array(2.5, np.float16), "empty": np.zeros((0, 3), np.float32)}


@pytest.fixture
def path(tmp_path):
    save_file(WEIGHTS, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def storage_order(path):
    with safe_open(path, "np") as file:
        return [name for name in file.offset_keys() if name != "empty"]


@pytest.mark.parametrize("window", [1, MIB, 1 << 30])
def test_tensors_come_in_storage_order_and_outlive_the_stream(path, tier, window):
    kept = dict(kf.stream(path, window_bytes=window, tier=tier))
    gc.collect()
    assert [name for name in kept if name != "empty"] == storage_order(path)
    for name, weight in WEIGHTS.items():
        tensor = kept[name]
        assert (type(tensor), tensor.name, tensor.shape, tensor.tier) == (kf.Tensor, name, weight.shape, tier)
        assert tensor.tobytes() == weight.tobytes()


@pytest.mark.parametrize("take", [np.from_dlpack, np.asarray, lambda tensor: np.asarray(tensor)[..., None]])
def test_an_array_keeps_its_tensor_from_being_reused(path, take):
    arrays = {name: take(tensor) for name, tensor in kf.stream(path, "cpu", MIB)}
    assert all(arrays[name].tobytes() == weight.tobytes() for name, weight in WEIGHTS.items())


def test_names_filter_but_do_not_reorder(path):
    wanted = [name for name in storage_order(path) if ".1" in name]
    for names in (wanted[::-1], set(wanted), lambda name: ".1" in name):
        with kf.Context() as context:
            assert [name for name, _ in kf.stream(path, names=names, context=context)] == wanted
            read = context.counter("buffered_io_bytes")
        assert read < sum(WEIGHTS[name].nbytes for name in wanted) + 8192
    assert list(kf.stream(path, names=[])) == []


def test_files_come_in_the_order_given_and_so_do_names_if_asked(tmp_path):
    files = [tmp_path / "b.safetensors", tmp_path / "a.safetensors"]
    for file, first in zip(files, (0, 2), strict=True):
        save_file({str(n): np.array([n]) for n in (first, first + 1)}, file)

    def values(**options):
        return [np.asarray(tensor).item() for _, tensor in kf.stream(files, **options)]

    assert values() == values(names=list("3021")) == [0, 1, 2, 3]
    assert values(names=list("3021"), keep_order=True) == [3, 0, 2, 1]


def test_scales_can_be_left_uncast(tmp_path):
    save_file({"w": np.ones(2, np.float32), "input_scale": np.array([1.2e-8], np.float32)}, tmp_path / "m.safetensors")
    for names in (None, ["w", "input_scale"]):
        tensors = kf.stream(tmp_path, names=names, dtype="F16", keep_scales=True)
        assert {name: tensor.dtype for name, tensor in tensors} == {"w": "F16", "input_scale": "F32"}


def test_a_cast_and_an_upload_of_slices(path):
    cast = dict(kf.stream(path, dtype="F16", floats_only=True, names=["ids", "layers.0.weight"]))
    assert np.array_equal(cast["layers.0.weight"], WEIGHTS["layers.0.weight"].astype(np.float16))
    assert cast["ids"].dtype == "I64"
    with kf.Upload(path) as upload:
        upload.enqueue("layers.6.weight", result_name="part", ranges=[range(2, 4), range(10, 50)])
        tensors = upload.stream()
    assert np.array_equal(dict(tensors)["part"], WEIGHTS["layers.6.weight"][2:4, 10:50])


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"names": ["ids", "other"]}, kf.NotFoundError, "other"),
        ({"names": "ids"}, kf.InvalidArgumentError, "names"),
        ({"window_bytes": 0}, kf.InvalidArgumentError, "window_bytes"),
        ({"window_bytes": -1}, kf.InvalidArgumentError, "window_bytes"),
        ({"window_bytes": "1G"}, kf.InvalidArgumentError, "window_bytes"),
        ({"dtype": "F16"}, kf.InvalidArgumentError, "ids"),
        ({"device": "gpu"}, kf.InvalidArgumentError, "device"),
        ({"tier": "file"}, kf.InvalidArgumentError, "tier"),
    ],
)
def test_bad_input_is_refused_by_the_call_and_not_by_the_loop(path, options, error, words):
    with pytest.raises(error, match=words):
        kf.stream(path, **options)


def test_a_null_stream_is_refused_by_the_call(path, tier):
    if tier != "system":
        with pytest.raises(kf.InvalidArgumentError, match="STREAM_LEGACY"):
            kf.stream(path, tier=tier, stream=0)


@pytest.mark.parametrize("leave", ["close", "drop"])
def test_it_reads_ahead_within_its_window_and_leaving_stops_it(path, leave):
    with kf.Context() as context:
        tensors = kf.stream(path, window_bytes=2 * MIB, context=context)
        name, tensor = next(tensors)
        eventually(lambda: context.counter("buffered_io_bytes") > MIB)
        if leave == "close":
            tensors.close()
            with pytest.raises(kf.InvalidArgumentError, match="closed"):
                next(tensors)
        del tensors
        context.drain(timeout=0)
        assert context.counter("buffered_io_bytes") <= 2 * MIB
    assert tensor.tobytes() == WEIGHTS[name].tobytes()


def test_threads_share_the_tensors_between_them(path):
    tensors, seen = kf.stream(path, window_bytes=MIB), []

    def take():
        for name, tensor in tensors:
            seen.append((name, tensor.tobytes()))

    threads = [threading.Thread(target=take) for _ in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert sorted(seen) == sorted((name, weight.tobytes()) for name, weight in WEIGHTS.items())


@pytest.mark.parametrize("keep", ["False", "tensor.nbytes < 8192", "number % 16 == 0"])
def test_memory_stays_within_the_window_and_what_is_kept(tmp_path, keep):
    sizes = [4096, 3 * MIB, MIB // 2, 4096, 5 * MIB + 1] * 24
    save_file({f"{n:03}": np.ones(size, np.uint8) for n, size in enumerate(sizes)}, tmp_path / "model.safetensors")
    grown, kept = run_script(f"""
        import kvferry as kf

        def resident(field):
            return 1024 * int(next(line for line in open("/proc/self/status") if field in line).split()[1])

        kf.load({str(tmp_path)!r}, names=["000"])
        before, kept = resident("VmRSS"), []
        for number, (_, tensor) in enumerate(kf.stream({str(tmp_path)!r}, window_bytes=24 << 20)):
            if {keep}:
                kept.append(tensor)
        print(resident("VmHWM") - before, sum(tensor.nbytes for tensor in kept))
    """)
    assert int(grown) < 24 * MIB + int(kept) + 3 * MIB


def test_a_forked_child_is_refused_and_keeps_its_tensors(path):
    run_script(f"""
        import os
        import kvferry as kf

        tensors = kf.stream({str(path)!r}, window_bytes=1 << 20)
        _, tensor = next(tensors)
        data = tensor.tobytes()
        if (child := os.fork()) == 0:
            try:
                next(tensors)
            except kf.UnsupportedError:
                del tensors
                os._exit(tensor.tobytes() != data)
            os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        next(tensors)
    """)


def test_ranks_read_a_cold_checkpoint_from_the_disk_once(tmp_path):
    size, path = 32 * MIB, tmp_path / "model.safetensors"
    save_file({str(n): np.full(size // 8, n, np.uint8) for n in range(8)}, path)

    def read_by_ranks(call):
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        (read,) = run_script(f"""
            import os, resource
            import kvferry as kf

            path = {str(path)!r}
            for at_once in (3, 1):
                for _ in range(at_once):
                    if os.fork() == 0:
                        {call}
                        os._exit(0)
                assert all(os.wait()[1] == 0 for _ in range(at_once))
            print(512 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock)
        """)
        return int(read) / size

    bypassing = read_by_ranks("kf.load(path, bypass_page_cache=True)")
    if bypassing == 0:
        pytest.skip("the temporary folder is not on a disk whose reads are counted")
    assert bypassing > 3.5
    assert 0.9 < read_by_ranks("kf.load(path)") < 1.2
    assert 0.9 < read_by_ranks("list(kf.stream(path))") < 1.2


@pytest.mark.parametrize("name", ["layers.3.weight", "scalar", "empty"])
def test_dlpack_copies_when_asked(path, tier, name):
    tensor = kf.load(path, tier=tier)[name]
    copy = np.from_dlpack(tensor, device="cpu", copy=True)
    assert np.array_equal(copy, WEIGHTS[name]) and copy.shape == WEIGHTS[name].shape
    copy[...] = 0
    assert tensor.tobytes() == WEIGHTS[name].tobytes()
    if tier == "device":
        assert np.array_equal(np.from_dlpack(tensor, device="cpu"), WEIGHTS[name])
        with pytest.raises(BufferError):
            np.from_dlpack(tensor, device="cpu", copy=False)


def test_a_copy_of_a_strided_destination_has_its_values(path):
    weight = WEIGHTS["layers.2.weight"]
    with kf.Upload(path) as upload:
        upload.enqueue("layers.2.weight", into=np.zeros((9000, 7), np.float32).T[1::2])
        assert np.array_equal(np.from_dlpack(upload.finish()["layers.2.weight"], copy=True), weight)
