"""Reading and checking a batch's file."""

import csv
import io
import json
import random
from pathlib import Path

import pytest
from adapter_files import photo, save_lora
from support import TINY, hydit

from hydit.batch.columns import row_values
from hydit.batch.table import read_table

CLEAN = 'prompt,seed,cfg_scale,size,sampler\n"a cat, ""Tom""",7,2.5,256x384,euler\n一只狗,,,,\n'
ROWS = [
    {"prompt": 'a cat, "Tom"', "seed": 7, "cfg_scale": 2.5, "image_size": (256, 384), "sampler": "euler"},
    {"prompt": "一只狗"},
]


def rows(name, text):
    Path(name).write_bytes(text.encode())
    return [row_values(cells) for _, cells in read_table(Path(name))]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.csv", CLEAN),
        ("p.csv", CLEAN.replace("7,2.5,256x384", "７,２．５,256，384")),
        ("P.CSV", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("p.csv", CLEAN.replace("\n", "\r").rstrip()),
        ("p.csv", "\n,,,,\n" + CLEAN.replace("\n", ",,\n \n,,,,,,\n")),
        ("p.csv", 'sep=;\nPrompt;SEED;Guidance;Image Size;sampler\n"a cat, ""Tom""";7;2,5;256×384;Euler\n一只狗;;;;\n'),
        (
            "p.csv",
            'seed, prompt, cfg-scale, height, width, sampler\n7.0, "a cat, ""Tom""", 2.5, 256, 384, euler\n,一只狗',
        ),
        ("p.tsv", '#id\tprompt\tseed\tguidance\tsize\tsampler\n1\ta cat, "Tom"\t7\t2.5\t256 384\teuler\n\t一只狗\n'),
        ("p.jsonl", "\ufeff" + "\r\n\r\n".join(json.dumps({"negative": None, **row}) for row in ROWS)),
    ],
)
def test_files_as_they_are_really_saved(name, text):
    assert rows(name, text) == ROWS


def test_a_lone_column_and_plain_text_keep_their_commas():
    expected = [{"prompt": "a cat, grey; asleep"}, {"prompt": "#1 dog"}]
    assert rows("p.csv", "prompt\na cat, grey; asleep\n#1 dog\n") == expected
    assert rows("p.txt", "\ufeffa cat, grey; asleep \r\n\r\n#1 dog") == expected


def test_whatever_a_csv_writer_writes_comes_back():
    draw = random.Random(0)
    for _ in range(200):
        prompts = ["a" + "".join(draw.choices('猫 ,;|"\t\n=', k=6)) + "z" for _ in range(3)]
        text = io.StringIO()
        writer = csv.writer(text, delimiter=draw.choice(",;\t|"), quoting=draw.choice([0, 1]))
        writer.writerows([("seed", "prompt"), *enumerate(prompts)])
        assert rows("p.csv", text.getvalue()) == [{"seed": i, "prompt": prompt} for i, prompt in enumerate(prompts)]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("p.csv", CLEAN.encode("utf-16"), "line 1: the encoding is not UTF-8"),
        ("p.csv", CLEAN.encode("gbk"), "p.csv, line 3: the encoding is not UTF-8"),
        ("p.txt", "a cat".encode("utf-16-le"), "not UTF-8"),
        ("p.txt", b"x" * 200_000, "past the limit of 100,000"),
        ("p.txt", b"\n \n", "holds no prompts"),
        ("p.csv", b"", "holds no prompts"),
        ("p.xlsx", b"PK", "none of .txt"),
        ("p.csv", b"a cat,3\n", "no column named prompt"),
        ("p.csv", b"prompt,sed\n", "write seed"),
        ("p.csv", b"prompt,steps,Infer Steps\n", "two columns for infer_steps"),
        ("p.csv", b'prompt,seed\na,1\n"b,2\nc,3\n', "line 3: a quote"),
        ("p.csv", b"prompt,seed\na cat, grey,1\n", "line 2: '1' is under no heading"),
        ("p.csv", b"prompt,seed\na,1.23E+09\n", "give a whole number"),
        ("p.csv", b"prompt,height\na,256\n", "both height and width"),
        ("p.jsonl", b'["a cat"]', "not a JSON object"),
        ("p.jsonl", b'{"prompt": "a", "seed": true}', "seed is True"),
        ("p.jsonl", b'{"prompt": "a", "lora": [3]}', "a LoRA is given as 3"),
        ("p.jsonl", b'{"prompt": "a", "image": "a\\u0000"}', "line 1"),
        ("p.jsonl", b'{"prompt": "a", "image": "~nobody-here/a"}', "line 1"),
        ("p.jsonl", b'{"prompt": "a", "lora": "' + b"x" * 5000 + b'"}', "line 1"),
        ("p.jsonl", b"[" * 90_000, "not JSON"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_files_name_the_cause(name, data, cause, capsys):
    Path(name).write_bytes(data)
    assert hydit("batch", name, "--demo") == 2
    assert cause in capsys.readouterr().err
    assert not Path("results").exists()


def test_every_fault_is_named_with_its_line_before_a_model_loads(tiny_root, capsys, monkeypatch):
    monkeypatch.delattr("hydit.pipeline.Pipeline")
    save_lora(Path("job/style"), TINY.arch)
    photo().save("job/photo.png")
    lines = [
        '"two\nlines",256x256,style,photo.png',
        "a,100x256,,",
        "",
        "b,,nothing,",
        ",256,,",
        "c,,,absent.png",
        "d,,,",
    ]
    Path("job/p.csv").write_text("\n".join(["prompt,size,lora,image", *lines]))
    assert hydit("batch", "job/p.csv", "--model-root", tiny_root) == 2
    faults = capsys.readouterr().err.splitlines()
    causes = [
        "line 4: height is 100",
        "line 6: there is no LoRA",
        "line 7: the prompt",
        "line 8: the image",
        "4 of the 6",
    ]
    assert all(cause in fault for cause, fault in zip(causes, faults, strict=True)), faults
    assert hydit("batch", "job/p.csv") == 2  # And before 14 GB are fetched.
