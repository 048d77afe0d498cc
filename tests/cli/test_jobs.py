import tracemalloc
from pathlib import Path

import pytest

from mindsd_kit import MindsdError
from mindsd_kit.generation.io import prompts_file
from mindsd_kit.generation.request import Request
from mindsd_kit.generation.rows import read_requests

PROMPTS = ["{red|blue} cat, [bold]", "一只猫 🐈", "قطة\u2028في سطر", '"Hello", it said', "# 1"]


@pytest.fixture
def read(tmp_path):
    def read(content, name="jobs.jsonl", **flags):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_requests([Request(**flags)], tmp_path / name)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_one_prompt_a_line(read, encoding, newline):
    text = newline.join(["", *PROMPTS[:2], " \t", *PROMPTS[2:]])
    jobs = read(text.encode(encoding), "prompts.TXT")
    assert [(job.line, job.prompt) for job in jobs] == list(zip([2, 3, 5, 6, 7], PROMPTS, strict=True))


@pytest.mark.parametrize("name", ["jobs.jsonl", "jobs.txt"])
def test_rows_override_the_flags(read, tmp_path, name):
    first, second, third = read(
        '\ufeff{"Prompt": "a", "seed": "7", "size": "832×480", "image": "in/a.png", "num_frames": 5.0}\r\n\r\n'
        '\ufeff{"prompt": "b", "seed": null, "image": "", "Negative-Prompt": ""}\r\n"c"',
        name,
        seed=3,
        width=64,
        negative_prompt="blur",
    )
    assert (first.seed, first.width, first.height, first.frames, first.image) == (7, 832, 480, 5, tmp_path / "in/a.png")
    assert (second.line, second.seed, second.width, second.image, second.negative_prompt) == (3, 3, 64, None, "")
    assert (third.prompt, third.negative_prompt) == ("c", "blur")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"prompt": "a",}', "not valid JSON at column"),
        ("a plain prompt", "not valid JSON"),
        ('[{"prompt": "a"}]', "not a JSON object"),
        ('{"promt": "a"}', "did you mean 'prompt'"),
        ('{"prompt": "a", "line": 1}', "unknown key"),
        ('{"prompt": ["a", "b"]}', "prompt: ['a', 'b']"),
        ('{"prompt": "\\ud83d"}', "prompt: "),
        *((f'{{"prompt": "a", "{key}": "a\\ud83d"}}', "cannot hold") for key in ("name", "image", "video", "lora")),
        ('{"prompt": "a", "name": "a\\udc80"}', "cannot hold"),
        ('{"prompt": "a", "image": "~\\u0000"}', "cannot hold"),
        ('{"prompt": "a", "seed": true}', "seed: True"),
        ('{"prompt": "a", "seed": -1}', "seed: -1"),
        ('{"prompt": "a", "seed": 1.5}', "seed: 1.5"),
        ('{"prompt": "a", "guidance": NaN}', "guidance: nan"),
        ('{"prompt": "a", "seed": 1, "Seed": 2}', "seed: set twice"),
        ('{"prompt": "a", "size": "64x64", "width": 32}', "width: set twice"),
        ('{"prompt": "a", "size": [480, 832]}', "832x480"),
        pytest.param('{"prompt": "' + "a" * 20_001 + '"}', "20000", id="long"),
        pytest.param('{"prompt": ' + "[" * 100_000, "deeply nested", id="nested"),
        pytest.param('{"seed": ' + "9" * 100_000 + "}", "huge number", id="huge"),
    ],
)
def test_a_bad_row_is_named_by_its_line(read, row, message):
    with pytest.raises(MindsdError, match=r"jobs\.jsonl:3: ") as raised:
        read(f'{{"prompt": "fine"}}\n\n{row}\n')
    assert message in str(raised.value)
    assert len(str(raised.value)) < 500


def test_several_mistakes_are_shown_at_once(read):
    with pytest.raises(MindsdError) as raised:
        read('{"seed": -1}\n' * 500)
    assert str(raised.value).count("seed: -1") == 10
    assert str(raised.value).endswith("and more, from line 11 on")


def test_bad_files(read, monkeypatch):
    monkeypatch.setattr(prompts_file, "MAX_BYTES", 10**6)
    for content, name, message in [
        (" \r\n", "a.txt", "is empty"),
        ("cat\ncafé".encode("cp1252"), "a.txt", "a.txt:2: not UTF-8"),
        ("cat".encode("utf-16-le"), "a.txt", "a.txt:1: not UTF-8"),
        ("- prompt: a cat", "a.YAML", "are not read"),
        ('[\n  {\n    "prompt": "a"\n  },\n', "a.txt", "a.txt:5: not valid JSON"),
        ('["a", "b"] c', "a.txt", "a.txt:1: not valid JSON"),
        ("```\na cat\n```", "a.txt", "a.txt:1: this is a Markdown fence"),
        ("a\n" * 100_001, "a.txt", "limit of 100,000 rows"),
        ("a" * 1_000_001, "a.txt", "limit of 1 MB"),
    ]:
        with pytest.raises(MindsdError, match=message):
            read(content, name)
    with pytest.raises(MindsdError, match="cannot be read"):
        read_requests([Request()], Path("missing.txt"))


def test_the_prompt_flag_is_used_or_refused(read):
    assert read('{"seed": 1}', prompt="a cat")[0].prompt == "a cat"
    with pytest.raises(MindsdError, match="--prompt is not used"):
        read("a dog", prompt="a cat")


@pytest.mark.parametrize(
    ("name", "content", "lines"),
    [
        ("a.csv", 'prompt,seed\n"a cat, ""Tom""\nruns",7\n,\n一只猫,\n', [2, 5]),
        ("a.CSV", '\ufeffsep=;\r\nSeed; PROMPT ;\r\n7;"a cat, ""Tom""\r\nruns";\r\n;;\r\n;一只猫\r\n', [3, 6]),
        ("a.txt", 'Prompt\tseed\r\n"a cat, ""Tom""\nruns"\t7\r\n一只猫\r\n'.encode("utf-16"), [2, 4]),
        ("a.tsv", 'My shots\t\n\t\nprompt\tseed\n"a cat, ""Tom""\nruns"\t7\nprompt\tseed\n一只猫\t\n', [4, 7]),
        ("a.json", '[\n {"prompt": "a cat, \\"Tom\\"\\nruns",\n  "seed": 7},\n\n "一只猫"\n]', [2, 5]),
        ("a.txt", '[{"prompt": "a cat, \\"Tom\\"\\nruns", "seed": 7}, "一只猫"]', [1, 1]),
    ],
)
def test_tables_and_lists(read, name, content, lines):
    jobs = read(content, name, seed=3)
    assert [(job.prompt, job.seed) for job in jobs] == [('a cat, "Tom"\nruns', 7), ("一只猫", 3)]
    assert [job.line for job in jobs] == lines


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.md"])
@pytest.mark.parametrize("title", ["", "Prompts\n", "# Prompts\n\n", "Prompts,,\n", "Prompts\n=======\n", "My shots\n"])
@pytest.mark.parametrize(
    "table",
    [
        "id,prompt,seed\n1,a cat,3",
        "#,prompt,seed\n1,a cat,3",
        "prompt;seed;notes\na cat;3;first",
        "ID, Prompt, Seed\n1, a cat, 3",
        "| # | **Prompt** | seed |\n|---|:--|-:|\n| 1 | a cat | 3 |",
        "prompt | seed\n- | -\na cat | 3",
        ",prompt,seed\n0,a cat,3.0",
        ",Unnamed: 0,prompt,seed\n0,0,a cat,3",
    ],
)
def test_a_table_is_found_under_any_name_and_title(read, name, title, table):
    assert [(job.prompt, job.seed) for job in read(title + table, name)] == [("a cat", 3)]


@pytest.mark.parametrize(
    "content",
    [
        ",prompt\n0,a cat",
        "Prompts\n,prompt\n0,a cat",
        "id,prompt\n0,a cat",
        "Prompts\n---\na cat",
        '{\n  "prompt": "a cat",\n  "seed": 0\n}\n',
        '{"prompt": "a cat",\n "seed": 0}',
    ],
)
def test_one_row_in_other_forms(read, content):
    assert [job.prompt for job in read(content, "a.txt")] == ["a cat"]


def test_several_indented_objects_have_their_lines(read):
    jobs = read('{\n "prompt": "a"\n}\n{\n "prompt": "b"\n}', "a.json")
    assert [(job.line, job.prompt) for job in jobs] == [(1, "a"), (4, "b")]


@pytest.mark.parametrize("form", ['["{}"]', '["{}', '{{\n"prompt": "{}"}}', '{{"prompt": "{}"}}', "{}", "prompt\n{}"])
def test_a_huge_prompt_is_refused_in_little_memory(read, form):
    content = form.format("a cat\\n" * 100_000)
    tracemalloc.start()
    with pytest.raises(MindsdError, match=r"20000|limit|not valid JSON"):
        read(content, "a.json")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < prompts_file.MAX_BYTES + 10 * len(content)


def test_one_column_a_decimal_comma_and_vbench(read):
    assert [job.prompt for job in read('Prompt\na cat, a dog\n"a, b"\n', "a.csv")] == ["a cat, a dog", "a, b"]
    assert read("#;prompt;guidance;Remarks\n1;a;3,5;good", "a.csv")[0].guidance == 3.5
    vbench = '[{"prompt_en": "a cat", "dimension": ["color"], "auxiliary_info": {"color": {"color": "red"}}}]'
    assert read(vbench, "VBench_full_info.json")[0].prompt == "a cat"


@pytest.mark.parametrize(
    "content",
    [
        'prompt,seed,guidance,width\na,"1,234,567",3.5,"1,280"',
        "prompt;seed;guidance;width\na;1.234.567;3,5;1280",
        "prompt\tseed\tguidance\twidth\na\t1\xa0234\xa0567\t\uff13\uff0e\uff15\t1\u202f280",
        '{"id": 4, "prompt": "a", "seed": 1234567, "guidance": 3.5, "width": 1280, "Notes": [1]}',
    ],
)
def test_formatted_numbers_and_notes(read, content):
    [job] = read(content, "a.txt")
    assert (job.prompt, job.seed, job.guidance, job.width) == ("a", 1234567, 3.5, 1280)


@pytest.mark.parametrize(
    "first",
    [
        "[cinematic] a cat",
        '["quoted"] cat',
        "a cat, prompt, quick",
        "image",
        "a\tcat",
        "seed, macro",
        "#cat,#dog",
        "- a cat",
    ],
)
def test_a_prompt_that_looks_like_a_table_or_a_list_stays_a_prompt(read, first):
    assert [job.prompt for job in read(f"{first}\na dog", "a.txt")] == [first, "a dog"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.XLSX", b"PK\3\4\0", "CSV UTF-8"),
        ("a.csv", "a cat,1\na dog,2", "a.csv:1: no header row"),
        ("a.csv", "prompt,seed\n,\n", "is empty"),
        ("a.csv", "prompt,sede\na,1", "a.csv:1: sede: unknown key; did you mean 'seed'"),
        ("a.csv", "prompt,seed\na cat, a dog,1", "a.csv:2: column 3 holds '1'"),
        ("a.csv", 'prompt,seed\na,1\n"a cat,1\nb,2', "a.csv:3: not a valid table"),
        ("a.csv", "prompt;seed\na;1.000", "a.csv:2: seed: 1.000 may be"),
        ("a.csv", "prompt;seed\na;1,000", "a.csv:2: seed: 1,000 may be"),
        ("a.csv", "prompt,name\na,../up", "a.csv:2: name: "),
        ("a.csv", "prompt,name\na,Cat\nb,cat", "a.csv:3: the name 'cat' is on line 2 too"),
        ("a.csv", "prompt,lora\na,none.safetensors", "a.csv:2: .*cannot be read"),
        ("a.json", '["a",\n 5]', "a.json:2: 5 is not a JSON object"),
        ("a.csv", "```\nprompt\na\n```", "a.csv:4: this is a Markdown fence"),
        ("a.json", "[]", "is empty"),
        ("a.txt", "prompt,seed,negative\na cat,3,blur", "a.txt:1: negative: unknown key"),
        ("a.txt", "Prompts\ntext,seed\na cat,3", "a.txt:2: text: unknown key"),
        ("a.txt", "Prompt, style, mood\na cat, ink, calm", "a.txt:1: style: unknown key"),
        ("a.txt", "Scene, Prompt\none, a cat", "a.txt:1: Scene: unknown key"),
        ("a.txt", "| What | Who |\n|---|---|\n| a cat | me |", "a.txt:2: this line belongs to a table"),
        ("a.txt", "a dog\nprompt\na cat", "a.txt:2: this line belongs to a table"),
        ("a.csv", ",prompt\nopening,a cat", "a.csv:2: column 1 holds 'opening'"),
    ],
)
def test_bad_tables_and_lists(read, name, content, message):
    with pytest.raises(MindsdError, match=message):
        read(content, name)
