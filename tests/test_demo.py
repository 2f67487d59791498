"""The README's demo, run as a user runs it."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from support.fresh import environment

Image = pytest.importorskip("PIL.Image")

DEMO = Path(__file__).parents[1] / "examples" / "train_jpeg.py"
SMALL = ["--count", "16", "--epochs", "1", "--batch-size", "4"]


def run_demo(*args, **env):
    return subprocess.run(
        [sys.executable, DEMO, *SMALL, *args],
        env=environment(**env),
        capture_output=True,
        text=True,
        timeout=100,
    )


def assert_trained(done, task, steps):
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"Training on {task}" in done.stdout
    assert f"identical at all {steps} steps" in done.stdout
    speeds = [line[:13].strip() for line in done.stdout.splitlines() if "images/s" in line]
    assert speeds == ["stock", "ring", "ring + cache"]
    count = task.split()[0]
    assert f"holds {count} images" in done.stdout and f"{count} hits, {count} misses" in done.stdout


def save_jpeg(path, mode="RGB", size=(80, 60)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.effect_noise(size, 60).convert(mode).save(path, "JPEG")


@pytest.fixture
def demo():
    return runpy.run_path(str(DEMO))


def test_makes_its_own_files_and_removes_them(tmp_path):
    assert_trained(run_demo(TMPDIR=str(tmp_path)), "16 images in 4 classes", 8)
    assert not list(tmp_path.rglob("*.jpg"))


def test_class_folders_with_odd_and_corrupt_files(tmp_path):
    save_jpeg(tmp_path / "cats/plain.jpg")
    save_jpeg(tmp_path / "cats/grey.JPG", "L")
    save_jpeg(tmp_path / "cats/nested/print.Jpeg", "CMYK")
    save_jpeg(tmp_path / "dogs/dot.jpeg", size=(1, 1))
    save_jpeg(tmp_path / "dogs/wide one.jpg", size=(2000, 30))
    (tmp_path / "dogs/cut.jpg").write_bytes((tmp_path / "cats/plain.jpg").read_bytes()[:1000])
    (tmp_path / "dogs/text.jpg").write_text("not a picture")
    (tmp_path / "dogs/notes.txt").write_text("not named as one")
    done = run_demo("--images", tmp_path)
    assert_trained(done, "5 images in 2 classes", 4)
    assert done.stderr.count("Skipping") == 2
    assert "cut.jpg" in done.stderr and "text.jpg" in done.stderr


def test_flat_folder(tmp_path):
    for number in range(20):
        save_jpeg(tmp_path / f"{number}.jpg")
    assert_trained(run_demo("--images", tmp_path), "16 images to tell which way is up", 8)


def test_unusable_folders_are_explained(demo, tmp_path):
    with pytest.raises(SystemExit, match="missing is not a folder"):
        demo["find_jpegs"](tmp_path / "missing", 4)
    with pytest.raises(SystemExit, match=r"has no \.jpg or \.jpeg files"):
        demo["find_jpegs"](tmp_path, 4)
    (tmp_path / "empty.jpg").touch()
    with pytest.raises(SystemExit, match="None of the JPEG files"):
        demo["find_jpegs"](tmp_path, 4)


def test_fails_if_the_losses_differ(demo, monkeypatch, capsys):
    make_loader = demo["shmloader"].make_loader

    def shuffling_otherwise_on_the_ring(*args, generator, transport, **kwargs):
        generator.manual_seed(int(transport == "ring"))
        return make_loader(*args, generator=generator, transport=transport, **kwargs)

    monkeypatch.setattr("shmloader.make_loader", shuffling_otherwise_on_the_ring)
    monkeypatch.setattr("torch.set_num_threads", lambda count: None)
    monkeypatch.setattr("sys.argv", [str(DEMO), *SMALL])
    assert demo["main"]() == 1
    assert "THE LOSSES DIFFER" in capsys.readouterr().out
