import contextlib
import json
import logging
import re
import struct
import subprocess
from pathlib import Path

import av
import imageio_ffmpeg
import numpy as np
import pytest
from PIL import ExifTags, Image

from mindsd_kit import MindsdError, load_config
from mindsd_kit.generation.io import encoding, media
from mindsd_kit.generation.io.encoding import Clip, Sound
from mindsd_kit.generation.io.output_files import check_writable, staging
from tests.support.disk import full_disk

RAMP = np.linspace(0, 1, 64)[None].repeat(8, 0)
NOISE = np.random.default_rng(0).integers(0, 255, (17, 16, 32, 3), dtype=np.uint8)
TINY = ("generate", "--steps", 1, "--height", 16, "--width", 16)


def ffmpeg(*arguments):
    return subprocess.run([imageio_ffmpeg.get_ffmpeg_exe(), *map(str, arguments)], capture_output=True, check=True)


def convert(path, *flags):
    """NOISE, at 16 frames a second, as an FFmpeg other than PyAV's writes it."""
    path.with_name("raw").write_bytes(NOISE.tobytes())
    ffmpeg("-f", "rawvideo", "-pix_fmt", "rgb24", "-s", "32x16", "-r", 16, "-i", path.with_name("raw"), *flags, path)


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


def lengths_when_cut(path, percents):
    """The numbers of frames that are read, without an error, from the file's beginnings."""
    whole, lengths = path.read_bytes(), set()
    for percent in percents:
        path.write_bytes(whole[: len(whole) * percent // 100])
        with contextlib.suppress(MindsdError):
            media.read_image(path, "image")
        with contextlib.suppress(MindsdError):
            lengths.add(len(media.read_video(path, "video", 99).frames))
    return lengths


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "suffix", ["gif", "tiff", "png", "webp", *["avif"] * (".avif" in Image.registered_extensions())]
)
def test_a_cut_off_animation_is_refused(tmp_path, suffix):
    first, *rest = map(Image.fromarray, NOISE[:4, :4, :4])
    first.save(tmp_path / f"a.{suffix}", save_all=True, append_images=rest)
    assert lengths_when_cut(tmp_path / f"a.{suffix}", range(101)) == {4}


@pytest.mark.parametrize(
    ("name", "flags"),
    [("a.mp4", "-movflags +faststart"), ("a.mov", ""), ("a.mkv", ""), ("a.webm", "-deadline realtime"), ("a.avi", "")],
)
@pytest.mark.parametrize("sound", ["", "-f lavfi -i sine=d=1.3:r=8000"], ids=["silent", "longer sound"])
def test_a_cut_off_video_is_refused(tmp_path, name, flags, sound):
    convert(tmp_path / name, *sound.split(), *flags.split(), "-pix_fmt", "yuv420p")
    assert lengths_when_cut(tmp_path / name, range(0, 101, 10)) == {17}


def test_a_trimmed_or_uneven_video_is_not_taken_for_cut_off(tmp_path):
    convert(tmp_path / "a.mp4")
    ffmpeg("-ss", 0.5, "-i", tmp_path / "a.mp4", "-c", "copy", tmp_path / "trimmed.mp4")
    assert len(media.read_video(tmp_path / "trimmed.mp4", "video", 99).frames) == 9
    convert(tmp_path / "uneven.mkv", "-vf", "setpts=N*N/16/TB")
    assert len(media.read_video(tmp_path / "uneven.mkv", "video", 99).frames) == 17


@pytest.mark.parametrize(("matrix", "tag"), [("bt709", "bt709"), ("bt601", "smpte170m")])
@pytest.mark.parametrize("scale", ["tv", "pc"])
def test_a_video_is_read_in_its_own_colours(tmp_path, matrix, tag, scale):
    Image.new("RGB", (16, 16), (51, 178, 51)).save(tmp_path / "a.png")
    flags = f"-vf scale=out_color_matrix={matrix}:out_range={scale} -colorspace {tag} -color_range {scale}"
    ffmpeg("-i", tmp_path / "a.png", *flags.split(), "-pix_fmt", "yuv420p", tmp_path / "a.mp4")
    [frame] = media.read_video(tmp_path / "a.mp4", "video", 5).frames
    assert np.abs(np.asarray(frame, int) - (51, 178, 51)).max() <= 3


def test_a_phone_video_is_turned_upright(tmp_path):
    with av.open(tmp_path / "a.mp4", "w") as container:
        stream = container.add_stream("libx264", width=32, height=16)
        container.mux(stream.encode(av.VideoFrame.from_image(Image.linear_gradient("L").resize((32, 16)))))
        container.mux(stream.encode())
    level, turned = (
        struct.pack(">9i", *(x << 16 for x in m), 0, 0, 0, 1 << 30) for m in ((1, 0, 0, 0, 1), (0, 1, 0, -1, 0))
    )
    before, _, after = (tmp_path / "a.mp4").read_bytes().rpartition(level)  # the track's matrix
    (tmp_path / "a.mp4").write_bytes(before + turned + after)
    ffmpeg("-i", tmp_path / "a.mp4", tmp_path / "upright.png")
    [frame] = media.read_video(tmp_path / "a.mp4", "video", 5).frames
    assert frame.size == (16, 32)
    assert np.abs(np.asarray(frame, int) - Image.open(tmp_path / "upright.png")).max() <= 3


@pytest.mark.parametrize("suffix", encoding.SUFFIXES)
def test_a_full_disk_is_noticed_at_the_last_byte(tmp_path, suffix):
    clip, path = Clip(NOISE[:1]), tmp_path / f"a{suffix}"
    encoding.encode(clip, path, suffix)
    good = path.read_bytes()
    with full_disk(len(good) - 1), pytest.raises(MindsdError, match="make room"), staging(path) as staged:
        encoding.encode(clip, staged, suffix)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], good)


@pytest.mark.parametrize("name", ["\ud83d.png", "a\0.png"])
def test_a_name_that_the_system_cannot_store(tmp_path, name):
    with pytest.raises(MindsdError, match="cannot hold"):
        check_writable(tmp_path / name, overwrite=True)


@pytest.mark.parametrize("suffix", [".mp4", ".gif"])
def test_chunks_give_the_file_that_the_whole_video_gives(tmp_path, suffix):
    encoding.encode(Clip(NOISE / 255), tmp_path / "whole", suffix)
    encoding.encode(Clip(iter(np.split(NOISE, [1, 5]))), tmp_path / "chunks", suffix)
    assert (tmp_path / "chunks").read_bytes() == (tmp_path / "whole").read_bytes()


@pytest.mark.parametrize(("channels", "rate"), [(1, 16_000), (2, 24_000), (2, 25_000)])
def test_sound_keeps_its_channels_and_its_timing(tmp_path, channels, rate):
    def tones(rate):
        return np.sin(2 * np.pi * np.outer([440, 700][:channels], np.arange(rate // 2) / rate)) / 2

    encoding.encode(Clip(NOISE, 30000 / 1001, Sound(tones(rate), rate)), tmp_path / "a.mp4", ".mp4")
    decoded = ffmpeg("-i", tmp_path / "a.mp4", "-ar", 24_000, "-f", "f32le", "-").stdout
    heard = np.frombuffer(decoded, "f4").reshape(-1, channels).T[:, :12_000]
    assert np.sqrt(np.mean((heard - tones(24_000)) ** 2)) < 0.02
    assert media.read_video(tmp_path / "a.mp4", "video", 99).fps == 30000 / 1001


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
