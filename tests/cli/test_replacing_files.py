"""Replacing a file loses neither content that the result cannot hold, nor its owner."""

import os
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

PIXELS = np.random.default_rng(0).integers(0, 256, (32, 32), np.uint8)


def write_layered_tiff(path):
    tifffile.imwrite(path, PIXELS, extratags=[(37724, 7, 8, b"8BIMLayr")])


def write_pyramid(path):
    with tifffile.TiffWriter(path) as writer:
        for level in 0, 1:
            writer.write(PIXELS[:: 2**level, :: 2**level], tile=(16, 16), subfiletype=level)


def write_two_arrays(path):
    with path.open("wb") as stream:
        np.save(stream, PIXELS)
        np.save(stream, ~PIXELS)


def write_stereo_pair(path):
    Image.fromarray(PIXELS).save(
        path, "MPO", save_all=True, append_images=[Image.fromarray(~PIXELS)]
    )


def write_motion_photo(path):
    Image.fromarray(PIXELS).save(path)
    path.write_bytes(path.read_bytes() + b"\0\0\0\x18ftypmp42")


@pytest.mark.parametrize(
    ("name", "write_file"),
    [
        ("a.tif", write_layered_tiff),
        ("a.tif", write_pyramid),
        ("a.npy", write_two_arrays),
        ("a.jpg", write_stereo_pair),
        ("a.jpg", write_motion_photo),
    ],
)
def test_input_with_further_content_is_not_replaced(run_cli, snapshot_files, name, write_file):
    write_file(Path(name))
    files = snapshot_files()
    assert run_cli(f"{name} -o {name} --force").has_error(f"{name}: replacing it would lose")
    assert snapshot_files() == files
    assert run_cli(f"{name} -o out.png --sigma 0").status == 0


def test_jpeg_with_a_preview_and_padding_is_replaced(run_cli):
    write_stereo_pair(path := Path("a.jpg"))
    with Image.open(path) as image:
        size = image.mpinfo[0xB002][1]["Size"].to_bytes(4, "little")
    content = path.read_bytes().replace(bytes(4) + size, b"\1\0\1\0" + size, 1)
    path.write_bytes(content + bytes(100))
    assert run_cli("a.jpg -o a.jpg --force --sigma 0 --quality 90").status == 0


@pytest.mark.parametrize("command", ["denoise", "inpaint", "demosaic --pattern RGGB"])
def test_dictionary_is_not_replaced_by_the_result(run_cli, command):
    np.save("atoms.npy", np.eye(64).reshape(64, 8, 8))
    result = run_cli(f"{command} grey_noisy.png -o atoms.npy --dictionary atoms.npy --force")
    assert result.has_error("atoms.npy: is also an input")


@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid(), reason="needs root to set an owner")
@pytest.mark.parametrize("can_set_owner", [True, False])
def test_owner_is_kept_or_the_file_is_not_replaced(run_cli, monkeypatch, can_set_owner):
    def deny_chown(*_):
        raise PermissionError

    os.chown("clean.png", 1234, 2345)
    if not can_set_owner:
        monkeypatch.setattr(os, "chown", deny_chown)
    result = run_cli("noisy.png -o clean.png --force --sigma 0")
    assert (
        result.status == 0 if can_set_owner else result.has_error("its owner (uid 1234, gid 2345)")
    )
    status = Path("clean.png").stat()
    assert (status.st_uid, status.st_gid) == (1234, 2345)
    assert (Path("clean.png").read_bytes() == Path("noisy.png").read_bytes()) == can_set_owner


def test_batch_resumes_in_its_input_directory(run_cli):
    Path("shots").mkdir()
    for name in "ab":
        Image.fromarray(PIXELS).save(f"shots/{name}.png")
    assert run_cli("shots/a.png -o shots --format tif --sigma 0").status == 0
    result = run_cli("shots -o shots --format tif --sigma 0 --skip-existing --json")
    statuses = {Path(record["input"]).name: record["status"] for record in result.records}
    assert statuses == {"a.png": "skipped", "b.png": "ok"}
