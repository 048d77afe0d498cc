import base64
import io
import json
import re
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from mindsd_kit import MindsdError, compare
from mindsd_kit.evaluate.compare.inspection import Inspector, head_errors
from mindsd_kit.evaluate.compare.page import MOST_FRAMES
from mindsd_kit.evaluate.runner import Seconds
from mindsd_kit.kernels.attention.execute import execute
from mindsd_kit.layout import Span, TokenLayout
from mindsd_kit.plan import BlockPlan
from mindsd_kit.sparse.engine import SparseCall
from mindsd_kit.sparse.schedule import Layer, Step
from tests.support.demo_clips import LAYERS, SMALL, SPARSE, demo


@pytest.fixture(scope="module")
def result():
    return compare(demo(), SPARSE, **SMALL)


class Page(HTMLParser):
    def __init__(self, result, path):
        super().__init__()
        result.save(path)
        self.source, self.tags, self.text = path.read_text(encoding="utf-8"), [], ""
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def pictures(self, name):
        return [decode(found["src"]) for tag, found in self.tags if tag == "img" and found["alt"] == name]

    def frames(self):
        return json.loads(re.search(r'application/json">(.*?)</script>', self.source)[1])


def decode(uri):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2]))))


def test_the_page_holds_the_results_and_needs_no_other_file(result, tmp_path):
    page = Page(result, tmp_path / "page.html")
    links = [value for _, found in page.tags for name, value in found.items() if name in ("src", "href")]
    assert all(link.startswith("data:image/") for link in links)
    assert not re.search(r"https?:|url\(|@import", page.source)
    for name, clip in (("Original", result.dense), ("Patched", result.patched)):
        assert np.array_equal(page.pictures(name)[0], (clip[0, result.worst_frame.frame] * 255).round())
    assert len(page.frames()) == SMALL["num_frames"]
    assert len(page.pictures("Block mask")) == 2 * LAYERS
    assert page.source.count("<title>layer 3, step 2: error") == 2
    assert f"<dt>sparse calls</dt><dd>{result.report.sparse_calls}</dd>" in page.source
    assert f"{result.psnr:.1f} dB" in page.text


@pytest.mark.parametrize(
    ("seconds", "psnr", "speed", "quality"),
    [
        (4, 45, "2.50× as fast as the original (4.0 s against 10.0 s), at a PSNR of 45.0 dB", "very hard to tell"),
        (9.9, 31, "no faster than the original", "differ in fine detail"),
        (12, 14, "slower than the original", "clearly differ"),
        (5, np.inf, "2.00× as fast as the original (5.0 s against 10.0 s). ", "the same, pixel for pixel"),
    ],
)
def test_the_page_and_the_text_open_with_a_verdict(result, tmp_path, seconds, psnr, speed, quality):
    times = {"dense_seconds": Seconds(8, 10), "patched_seconds": Seconds(3, seconds)}
    result = replace(result, psnr=psnr, **times)
    verdict = str(result).splitlines()[0]
    assert verdict.startswith(f"The whole request is {speed}")
    assert quality in verdict
    text = Page(result, tmp_path / "page.html").text
    assert text.index(verdict) < text.index("PSNR says how close") < text.index("Denoising")


def test_a_prompt_stays_text(result, tmp_path):
    prompt = '</title></pre><script>alert("猫")</script> &amp; \x1b[2J \ud800'
    page = Page(replace(result, _call={**result._call, "prompt": prompt}), tmp_path / "page.html")
    assert sum(tag == "script" for tag, _ in page.tags) == 2
    assert page.text.count('</title></pre><script>alert("猫")</script> &amp; \\x1b[2J \\ud800') == 2


def test_several_configs_share_a_page_and_one_dense_generation(result, tmp_path):
    path = tmp_path / "<b>&.yaml"
    path.write_text(json.dumps({**SPARSE, "sparsity": 0.3}))
    first, second = both = compare(demo(), [SPARSE, path], **SMALL)
    assert (first.name, second.name) == ("config 1", str(path))
    assert first.psnr == result.psnr < second.psnr
    assert first.dense is second.dense
    assert [each["psnr"] for each in both.to_dict()["comparisons"]] == [first.psnr, second.psnr]
    page = Page(both, tmp_path / "page.html")
    assert page.text.count(str(path)) == 4  # in the verdict, in the overview, as a heading and under the wipe
    assert sum(found.get("class") == "wipe" for _, found in page.tags) == 2
    for each, picture in zip(both, page.pictures("Patched"), strict=True):
        assert np.array_equal(picture, (each.patched[0, each.worst_frame.frame] * 255).round())


def test_a_long_large_clip_is_reduced_but_its_worst_frame_is_not(result, tmp_path):
    clip = np.broadcast_to(np.linspace(0, 1, 700, dtype=np.float32)[:, None], (2, 200, 12, 700, 3))
    scores = np.full((2, 200), 40.0)
    scores[1, 1], scores[1, 5] = 20, np.inf
    page = Page(replace(result, dense=clip, patched=clip, frame_psnr=scores), tmp_path / "page.html")
    widths = [decode(frame["pictures"][0]).shape[1] for frame in page.frames()]
    assert widths == [640, 700, *[640] * (MOST_FRAMES - 1)]
    assert "this is number 1" in page.text


def test_a_file_is_replaced_only_on_request_and_only_whole(result, tmp_path, monkeypatch):
    path = tmp_path / "page.html"
    path.write_text("mine")
    with pytest.raises(MindsdError, match="overwrite=True"):
        result.save(path)

    def full_disk(_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patched:
        patched.setattr("os.fsync", full_disk)
        with pytest.raises(MindsdError, match="No space left"):
            result.save(path, overwrite=True)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("page.html", "mine")]


def sparse_call(q, k, v, plan, out, key_mask=None):
    layout = TokenLayout((Span.of_grid((1, 1, q.shape[2])),), key_mask)
    return SparseCall(Layer("transformer", 0, 1), Step(0, 1), q, k, v, layout, 0.3, plan, out)


def test_errors_match_dense_attention_with_orders_padding_and_grouped_heads():
    q, (k, v) = torch.randn(2, 4, 200, 8), torch.randn(2, 2, 2, 200, 8)
    lengths = torch.tensor([200, 150])
    real = torch.arange(200) < lengths[:, None]
    k[1, :, 150:] = torch.nan
    plan = BlockPlan(torch.rand(2, 4, 4, 13) < 0.5, (64, 16), torch.rand(2, 4, 200).argsort(), None, lengths)
    out, _ = execute(q, k, v, plan, 0.3, "reference")
    dense = F.scaled_dot_product_attention(q, k.nan_to_num(), v, real[:, None, None], scale=0.3, enable_gqa=True)
    difference, size = ((x * real[:, None, :, None]).norm(dim=(2, 3)) for x in (out - dense, dense))
    torch.testing.assert_close(head_errors(sparse_call(q, k, v, plan, out, real), torch.arange(200)), difference / size)


def test_a_huge_mask_becomes_a_small_picture():
    q = torch.randn(1, 4, 65_536, 2)
    mask = torch.zeros(1, 4, 1024, 4096, dtype=torch.bool)
    for head, every in enumerate((2, 16, 1, 4)):
        mask[0, head, :512, ::every] = True
    inspector = Inspector()
    inspector(sparse_call(q, q, q, BlockPlan(mask, (64, 16)), q))
    [pictures] = inspector.masks.values()
    assert [(picture.head, picture.kept) for picture in pictures] == [(1, 1 / 32), (0, 1 / 4), (2, 1 / 2)]
    assert np.array_equal(pictures[1].density, np.repeat([0.5, 0], 128 * 256).reshape(256, 256))
