"""`predict`: images, masks and tables, without overwriting the user's files."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import demo
from demo.models import Denoiser
from devicesafe.images.pictures import read_picture
from rendering import project
from running import LAST, ON_CPU, model_weights

exhaustive = pytest.mark.exhaustive
SHORT = "trainer.max_steps=2"


def write_noise(name, width=13, height=7):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.effect_noise((width, height), 50).save(name)


def files_in(folder="out"):
    return sorted(file.relative_to(folder).as_posix() for file in Path(folder).rglob("*.*"))


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=exhaustive)])
def test_predict_denoises_each_image(trained, cli, devices):
    trained("denoise")
    sizes = {"a.b.jpg": (1, 1), "sub/a b.PNG": (13, 7), "sub/deep/c.bmp": (40, 33)}
    for name, size in sizes.items():
        write_noise(f"in/{name}", *size)
    assert (
        "Wrote 3"
        in cli("predict", LAST, "in", "--out", "out", ON_CPU, f"trainer.devices={devices}").out
    )
    assert files_in() == ["a.b.png", "sub/a b.png", "sub/deep/c.png"]
    model = Denoiser()
    model.load_state_dict(model_weights())
    for name, output in zip(sizes, files_in(), strict=True):
        expected = model(read_picture(f"in/{name}")[None])[0].clamp(0, 1)
        torch.testing.assert_close(read_picture(f"out/{output}"), expected, rtol=0, atol=0.6 / 255)


def test_predict_protects_its_inputs(trained, cli):
    trained("denoise")
    write_noise("in/a.png")
    before = Path("in/a.png").read_bytes()
    Path("link").symlink_to("in")
    for source, out in (("in", "in"), ("in/a.png", "in"), ("in", "link")):
        assert "would be overwritten" in cli("predict", LAST, source, "--out", out, status=2).err
    write_noise("in/a.jpg")
    error = cli("predict", LAST, "in", "--out", "out", status=2).err
    assert "in/a.jpg and in/a.png would both become out/a.png" in error
    assert "would be overwritten" in cli("predict", LAST, "in/a.jpg", "--out", "in", status=2).err
    write_noise("truth/a.png")
    assert "truth/a.png" in cli("predict", LAST, "in/a.jpg", "--out", "truth", status=2).err
    for _ in range(2):
        cli("predict", LAST, "in/a.jpg", "--out", "again")
    assert "nowhere" in cli("predict", LAST, "nowhere", "--out", "out", status=2).err
    assert Path("in/a.png").read_bytes() == before
    assert not Path("out").exists()


def test_predict_frames_and_masks(trained, cli):
    trained("frames")
    for name in [*(f"a/f{n}.png" for n in range(7, 13)), *(f"b/f{n}.png" for n in range(4))]:
        write_noise(f"in/{name}")
    cli("predict", LAST, "in", "--out", "out", package="demo_frames")
    assert files_in() == ["a/f11.png", "a/f12.png"]
    shutil.rmtree("run")
    trained("segment")
    image = project("segment") / "samples/val/images/bottom_right.png"
    cli("predict", LAST, image, "--out", "masks", package="demo_segment")
    mask = np.asarray(Image.open("masks/bottom_right.png"))
    assert mask.shape == (256, 256)
    assert set(np.unique(mask)) <= {0, 1}


def test_predict_says_what_another_dataset_lacks(cli):
    cli("train", "trainer.max_steps=1")
    assert "find_inputs" in cli("predict", LAST, ".", "--out", "out", status=2).err


def test_predict_takes_the_longest_file_names(trained, cli):
    trained("denoise")
    write_noise(f"in/{'a' * 250}.jpg")
    cli("predict", LAST, "in", "--out", "out")
    assert files_in() == [f"{'a' * 250}.png"]


def test_predict_writes_a_csv_in_which_names_stay_text(cli):
    names = {"007": "./007", "1e3": "./1e3", "=1+1.txt": "./=1+1.txt", 'a,"b".txt': 'a,"b".txt'}
    names |= {"ß\n.txt": "ß\n.txt"}
    Path("in").mkdir()
    for number, name in enumerate(names):
        Path("in", name).write_text(str(number))
    cli("train", SHORT, "data.val={_target_: mine.PointFiles, folder: in}")
    for out, file in [
        ("out", "out/predictions.csv"),
        ("out", "out/predictions.csv"),
        ("a.csv", "a.csv"),
    ]:
        assert f"5 row(s) to {file}" in cli("predict", LAST, "in", "--out", out).out
    with open("a.csv", newline="", encoding="utf-8") as table:
        rows = list(csv.DictReader(table))
    assert [(row["file"], row["folder"]) for row in rows] == [(n, "in") for n in names.values()]
    expected = demo.load_model(LAST)(torch.arange(5.0)[:, None].expand(5, 4))[:, 0]
    assert [float(row["value"]) for row in rows] == pytest.approx(expected.tolist(), abs=1e-5)

    corrected = '"file","value"\n"007",5\n'
    Path("a.csv").write_text(corrected)
    assert "a-1.csv" in cli("predict", LAST, "in", "--out=a.csv").err
    assert Path("a-1.csv").read_text() == corrected
    Path("mine.csv").write_text("file,label\n")
    assert "would be overwritten" in cli("predict", LAST, "in", "--out=mine.csv", status=2).err


def test_no_cell_of_the_csv_is_a_formula(cli, monkeypatch):
    texts = ["=1+1", " @SUM(A1)", "-2+3", "+cmd|x", Path("=a")]
    row = {f"text {n}": text for n, text in enumerate(texts)}
    row |= {"=name": -1.5, "numpy": np.float32(-2), "tensor": torch.tensor(-3), "sign": "-"}
    monkeypatch.setattr("mine.PointFiles.to_row", staticmethod(lambda prediction: row))
    Path("in").mkdir()
    Path("in/a").write_text("1")
    cli("train", SHORT, "data.val={_target_: mine.PointFiles, folder: in}")
    cli("predict", LAST, "in", "--out=a.csv")
    names, cells = csv.reader(Path("a.csv").read_text().splitlines(), quoting=csv.QUOTE_NONNUMERIC)
    assert "'=name" in names
    assert cells == ["a", *(f"'{text}" for text in texts), -1.5, -2, -3, "-"]
