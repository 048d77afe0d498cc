import json
import logging
import re
import subprocess
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
from PIL import ExifTags, Image

from mindsd_kit import MindsdError, load_config
from mindsd_kit.generation.io import encoding, media
from mindsd_kit.generation.io.encoding import Clip

RAMP = np.linspace(0, 1, 64)[None].repeat(8, 0)
TINY = ("generate", "--steps", 1, "--height", 16, "--width", 16)


def ffmpeg(*arguments):
    return subprocess.run([imageio_ffmpeg.get_ffmpeg_exe(), *map(str, arguments)], capture_output=True, check=True)


def metadata(path):
    if path.endswith(".mp4"):
        tags = ffmpeg("-i", path, "-f", "ffmetadata", "-").stdout.decode()
        return json.loads(re.sub(r"\\(.)", r"\1", re.search("^comment=(.*)", tags, re.M)[1]))
    with Image.open(path) as image:
        found = image.info.get("Comment") or image.info.get("comment")
        return json.loads(found or image.getexif()[ExifTags.Base.ImageDescription])


@pytest.mark.parametrize(
    ("name", "white", "dtype"),
    [("a.png", 65535, "u2"), ("a.tif", 65535, "u2"), ("a.tif", 65535, "i4"), ("a.tif", 1, "f4"), ("a.tif", 255, "f4")],
)
def test_deep_pictures_keep_their_tones(tmp_path, name, white, dtype):
    Image.fromarray((RAMP * white).astype(dtype)).save(tmp_path / name)
    assert np.abs(np.asarray(media.read_image(tmp_path / name, "image")) - 255 * RAMP[..., None]).max() < 0.51


def test_a_dark_16_bit_picture_stays_dark(tmp_path):
    Image.fromarray(np.full((2, 2), 200, "u2")).save(tmp_path / "a.png")
    assert media.read_image(tmp_path / "a.png", "image").getpixel((0, 0)) == (1, 1, 1)


@pytest.mark.parametrize(("mode", "name"), [("RGBA", "a.png"), ("LA", "a.png"), ("RGBA", "a.gif"), ("RGBA", "a.webp")])
def test_a_transparent_picture_goes_onto_white_with_a_note(tmp_path, caplog, mode, name):
    logo = np.zeros((4, 4, 4), "u1")
    logo[0, 0, 3] = 255
    Image.fromarray(logo).convert(mode).save(tmp_path / name, lossless=True)
    with caplog.at_level(logging.INFO, "mindsd_kit.notes"):
        picture = media.read_image(tmp_path / name, "image")
    assert (picture.getpixel((0, 0)), picture.getpixel((3, 3))) == ((0, 0, 0), (255, 255, 255))
    assert "onto white" in caplog.text


@pytest.mark.parametrize("name", ["-a %d.mp4", "a.gif", "a.png", "a.webp", "folder"])
def test_a_video_is_read_in_order(tmp_path, name):
    frames, path = np.linspace(0, 1, 12)[:, None, None, None] * np.ones((16, 32, 3)), tmp_path / name
    if name == "folder":
        path.mkdir()
        (path / "notes.txt").touch()
        for number, frame in enumerate(frames):
            Image.fromarray((frame * 255).astype("u1")).save(path / f"frame{number}.PNG")
    else:
        encoding.encode(Clip(frames, 10), path, path.suffix)
    video = media.read_video(path, "video", 11)
    assert np.abs(np.stack(video.frames) - 255 * frames[:11]).max() < 4
    assert video.fps == (None if name == "folder" else 10)


def test_videos_that_cannot_be_read(tmp_path, monkeypatch):
    (tmp_path / "page.mp4").write_text("<html>")
    for name, message in (("page.mp4", "cannot be read"), ("missing.mp4", "No such file"), (".", "no frames")):
        with pytest.raises(MindsdError, match=message) as raised:
            media.read_video(tmp_path / name, "--video", 5)
        assert len(str(raised.value)) < 500
    encoding.encode(Clip(np.random.default_rng(0).random((3, 8, 8, 3))), tmp_path / "a.gif", ".gif")
    monkeypatch.setattr(media, "MAX_VIDEO_PIXELS", 100)
    with pytest.raises(MindsdError, match="limit of 100 pixels"):
        media.read_video(tmp_path / "a.gif", "--video", 5)


def test_a_video_is_bt_709_and_says_so(tmp_path):
    red, green, blue = colour = np.array([51, 178, 51]) / 255
    encoding.encode(Clip(np.ones((2, 720, 1280, 3), "f4") * colour), tmp_path / "a.mp4", ".mp4")
    decoded = ffmpeg("-i", tmp_path / "a.mp4", "-frames:v", 1, "-f", "rawvideo", "-")
    assert b"yuv420p(tv, bt709" in decoded.stderr
    luma = 0.2126 * red + 0.7152 * green + 0.0722 * blue
    expected = [16 + 219 * luma, 128 + 224 * (blue - luma) / 1.8556, 128 + 224 * (red - luma) / 1.5748]
    stored = np.frombuffer(decoded.stdout, "u1")[[0, 720 * 1280, -1]]
    assert np.abs(stored - expected).max() < 1.5


@pytest.mark.parametrize("suffix", encoding.SUFFIXES)
def test_metadata_is_stored_as_it_is(tmp_path, suffix):
    facts = {"prompt": '-猫 "a=b;#\\"\n🐈', "seed": 3, "negative_prompt": "猫" * 20_000}
    encoding.encode(Clip(np.zeros((1, 8, 8, 3)), metadata=facts), tmp_path / f"a{suffix}", suffix)
    assert metadata(f"{tmp_path}/a{suffix}") == {**facts, "negative_prompt": "(too long to store)"}


def test_a_file_says_what_it_was_made_from(mindsd):
    assert (
        mindsd(*TINY, "--frames", 1, "--prompt", "red", "--seed", 4, "--config", "fast", "--output", "a.JPG").code == 0
    )
    stored = metadata("a.JPG")
    assert (stored["prompt"], stored["seed"], stored["settings"]["steps"]) == ("red", 4, 1)
    assert load_config(stored["config"]) == load_config("fast")


def test_quality_is_honoured_or_refused(mindsd):
    for suffix in ("mp4", "webp"):
        for quality in (2, 9):
            assert mindsd(*TINY, "--frames", 3, "--video-quality", quality, "--output", f"{quality}.{suffix}").code == 0
        assert Path(f"2.{suffix}").stat().st_size < Path(f"9.{suffix}").stat().st_size
    assert "not .gif" in mindsd(*TINY, "--video-quality", 5, "--output", "a.gif").err
