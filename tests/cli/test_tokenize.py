import bz2
import contextlib
import functools
import gzip
import http.server
import json
import lzma
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

import megasamplers as ms
from megasamplers.tokenizing import encoding, job, reading
from tests.support.bucket import Bucket
from tests.support.examples import commands_in_help

ODD = ["", " caf\u00e9 \U0001f600\u2028x\x85y\r\n\0", "a<end>b"]


@functools.cache
def tokenizer(size=300):
    made = Tokenizer(models.BPE())
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=["<end>"], initial_alphabet=alphabet, show_progress=False
    )
    made.train_from_iterator(texts("training"), trainer)
    return made


def texts(name, count=40):
    return [f"Page {n} of {name} is {'very ' * (n % 9)}short." for n in range(count)]


def lines(documents):
    return "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in documents).encode()


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def put(path, data):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(data, dict):
        pq.write_table(pa.table(data), path, row_group_size=70)
    else:
        Path(path).write_bytes(data)


def ids(documents, by=None, eod=0):
    return [[*(by or tokenizer()).encode(text, add_special_tokens=False).ids, eod] for text in documents]


def pairs(folder="out"):
    names = (str(file.with_suffix("")) for file in Path(folder).rglob("*.idx"))
    return {name[len(folder) + 1 :]: [each.tolist() for each in ms.IndexedDocuments(name)] for name in names}


@pytest.fixture
def run(ask, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    monkeypatch.setattr(reading, "CHUNK_BYTES", 500)
    put("model/tokenizer.json", tokenizer().to_str().encode())
    put("model/tokenizer_config.json", b'{"eos_token": {"content": "<end>"}}')
    return lambda *words, code=0: ask(
        "tokenize", "--tokenizer", "model", "--output", "out", *words, code=code, text=True
    )


def put_every_kind():
    codecs = {"gz": gzip.compress, "zst": zstd, "bz2": bz2.compress, "xz": lzma.compress}
    for name, compress in codecs.items():  # In two parts, as `cat` and parallel compressors write them.
        put(f"text/packed/{name}.json.{name}", compress(lines(texts(name))) + compress(lines(ODD)))
    put("text/windows.JSONL", b"\xef\xbb\xbf" + lines(texts("windows")).replace(b"\n", b"\r\n \r\n").rstrip())
    put("text/table.parquet", {"id": range(203), "text": texts("table", 200) + ODD})
    put("text/book.txt", b"\xef\xbb\xbfOne\r\n\r\ntwo.\r\n")
    for other in ("README.md", "picture.png", ".hidden.txt"):
        put(f"text/{other}", b"Not data.")
    put("text/empty.jsonl", b"\n")
    expected = {f"packed/{name}": texts(name) + ODD for name in codecs}
    expected |= {"windows": texts("windows"), "table": texts("table", 200) + ODD, "book": ["One\n\ntwo.\n"]}
    return {name: ids(documents) for name, documents in expected.items()}


def test_every_kind_of_input_becomes_a_source_that_megatron_reads_too(run, monkeypatch):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    monkeypatch.setattr(job, "_PROGRESS_SECONDS", 0)
    monkeypatch.setattr(encoding, "_RENEW_AFTER", 2000)
    expected, said = put_every_kind(), run("text", "text/book.txt", "--workers", 3)
    assert pairs() == expected
    assert "gigatoken" not in said and "text/windows.JSONL: 100%" in said and "empty.jsonl, which is empty" in said
    assert "Passing over 2 of the files in text" in said
    for name, documents in expected.items():
        dataset = IndexedDataset(f"out/{name}")
        assert [each.tolist() for each in dataset[:]] == documents
    loader = ms.build_dataloader(None, {"name": "corpus", "data_path": "out", "seq_length": 4, "micro_batch_size": 2})
    assert next(iter(loader))["tokens"].shape == (2, 4)


def test_urls(run):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def copyfile(self, source, to):
            to.write(source.read(len(lines(texts("cut", 9))) if "cut" in self.path else -1))

    expected = put_every_kind()
    put("cut.jsonl", lines(texts("cut")))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            said = run(f"{url}/text/table.parquet?signature=secret", f"{url}/text/*.txt")
            assert pairs() == {name: expected[name] for name in ("table", "book")}
            assert "secret" not in said + Path("out/.tokenize/pairs/table.json").read_text()
            assert "6 of 8 inputs are new" in run(f"{url}/text/")
            assert "not found" in run(f"{url}/missing.jsonl", code=2)
            assert f"Can't read {url}/cut.jsonl" in run(f"{url}/cut.jsonl", code=2)
            assert pairs() == expected
            put("text/book.txt", Path("text/book.txt").read_bytes().replace(b"two", b"six"))
            assert "has changed" in run(f"{url}/text/book.txt", code=2)
        finally:
            server.shutdown()
    run(f"file://{os.getcwd()}/text/packed", "--output", "packed")
    assert pairs("packed")["zst"] == expected["packed/zst"]


def test_a_bucket(run):
    expected = put_every_kind()
    command = [sys.executable, "-m", "megasamplers", "tokenize", "--tokenizer", "model", "--output", "out"]
    with Bucket(".", "data"):
        said = subprocess.check_output([*command, "s3://data/text/packed/*z*", "s3://data/text"], text=True)
    assert "8 of 8 inputs are new" in said
    assert pairs() == expected


def test_a_second_run_does_only_what_is_new_and_refuses_changes(run):
    put("text/a.jsonl", data := lines(texts("a", 400)))
    run("text")
    made = os.stat("out/a.bin").st_mtime_ns
    put("text/a.jsonl", data)
    put("text/a.jsonl.gz", gzip.compress(data))
    put("text/b.jsonl", lines(texts("b")))
    put("other/b.jsonl", lines(texts("c")))
    assert "2 of 4 inputs are new" in run("text", "other/b.jsonl")
    assert "0 of 1 inputs are new" in run(os.path.abspath("other"))
    shutil.copytree("text", "moved")
    assert "moved/b.jsonl, which holds the same as text/b.jsonl" in run("moved")

    put("moved/a.jsonl", data + lines(["More."]))
    assert "moved/a.jsonl begins as text/a.jsonl did" in run("moved", code=2)
    put("text/a.jsonl", data.replace(b"Page 200", b"Page 002"))
    assert "text/a.jsonl has changed" in run("text", code=2)
    put("second.json", tokenizer(280).to_str().encode())
    assert "another tokenizer" in run("other", "--tokenizer", "second.json", "--eod-token", "<end>", code=2)
    assert "end with token 0, and not 5" in run("other", "--eod-token", 5, code=2)
    assert "with --text-key text" in run("other", "--text-key", "id", code=2)
    assert pairs() == {"a": ids(texts("a", 400)), "b": ids(texts("b")), "other/b": ids(texts("c"))}
    assert os.stat("out/a.bin").st_mtime_ns == made

    os.remove("out/a.idx")
    run("text/a.jsonl")
    assert pairs()["a"][200] == ids([texts("a", 400)[200].replace("200", "002")])[0]
    shutil.rmtree("out/.tokenize")
    assert "has no record of it" in run("text", code=2)


def test_an_input_is_known_under_another_name_and_size_but_not_by_its_first_document(run):
    put("a.jsonl", data := lines(["", *texts("a", 400)]))
    run("a.jsonl")
    put("packed.jsonl.gz", gzip.compress(data))
    put("other/a.jsonl", lines(["", *texts("b")]))
    assert "packed.jsonl.gz, which holds the same as a.jsonl" in run("packed.jsonl.gz", "other")
    put("grown.jsonl", data + lines(["More."]))
    assert "grown.jsonl begins as a.jsonl did" in run("grown.jsonl", code=2)
    assert sorted(pairs()) == ["a", "other/a"]
    assert "Wrote out/grown" in run("a.jsonl", "grown.jsonl")


def test_many_short_files_are_told_of_with_the_remedy_that_training_names(run):
    for number in range(11):
        put(f"text/{number}.txt", texts(number)[0].encode())
    assert "Many short files" not in run("text/?.txt")
    assert re.search(r"11 pairs.* leave out 100% .*\n.*Many short files", run("text"))
    put("text/long.jsonl", lines(texts("long", 300)))
    run("text")
    with pytest.raises(ms.SamplerConfigError, match="Many short files"):
        ms.build_dataloader(None, {"name": "corpus", "data_path": "out", "seq_length": 2048, "micro_batch_size": 1})


def test_a_record_that_cant_be_written_leaves_no_pair(run):
    put("a.txt", b"x")
    put("out/.tokenize/pairs", b"")
    assert "Can't write out/.tokenize/pairs/a.json" in run("a.txt", code=2)
    assert os.listdir("out") == [".tokenize"]


GOOD = lines(texts("good"))


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("b.jsonl", GOOD + b'\n{"text": "cut', "b.jsonl, line 42, is not valid JSON"),
        ("b.jsonl", GOOD + b'{"body": "x"}', "line 41, has no 'text', but only ['body']"),
        ("b.jsonl", GOOD + b'{"text": null}', "line 41, has None as its 'text'"),
        ("b.jsonl", GOOD + b'{"text": "\\ud83d"}', "line 41, has '\\ud83d', which is half"),
        ("b.jsonl", GOOD + b'{"text": "\xe9"}', "line 41, is not UTF-8"),
        ("b.json", b'[{"text": "x"}]', "one object"),
        ("b.jsonl.gz", gzip.compress(GOOD)[:-20], "Can't read b.jsonl.gz"),
        ("b.jsonl.zst", zstd(GOOD)[:-20], "Can't read b.jsonl.zst"),
        ("b.parquet", {"text": [*texts("b", 99), None]}, "b.parquet, row 100, has None"),
        ("b.parquet", {"body": ["x"]}, "--text-key"),
        ("b.parquet", GOOD, "Can't read b.parquet"),
        ("b.txt", b"one\ntwo \xe9", "b.txt, line 2, is not UTF-8"),
        ("b.txt", "one".encode("utf-16-le"), "is not UTF-8"),
        ("b.jsonl.1", GOOD, "looks like JSON Lines"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_input_is_named_and_those_before_it_are_kept(run, name, data, message):
    put("a.txt", b"Fine.")
    put(name, data)
    assert message in run("a.txt", name, code=2)
    assert sorted(os.listdir("out")) == [".tokenize", "a.bin", "a.idx"]


def test_bad_arguments(run):
    put("a.csv", b"text\nx\n")
    put("a.txt", b"x")
    assert "not found" in run("missing", code=2)
    assert "no files of text" in run("*.jsonl", code=2)
    assert "Convert it" in run("a.csv", code=2)
    assert "Can't write a.csv" in run("a.txt", "--output", "a.csv", code=2)
    assert "--workers" in run("a.txt", "--workers", 0, code=2)
    assert "not one token" in run("a.txt", "--eod-token", "<nothing>", code=2)
    os.remove("model/tokenizer_config.json")
    assert "with --eod-token" in run("a.txt", code=2)
    put("model/config.json", b'{"eos_token_id": 0}')
    assert "'<end>', id 0, from eos_token_id in config.json" in run("a.txt")


def test_a_long_text_file_is_cut_between_lines_or_else_between_characters(run, monkeypatch):
    monkeypatch.setattr(reading, "LONGEST_TEXT", 9)
    put("a.py", ("one\ntwo\nthree\n" + "\u4e2d" * 200).encode())
    run("*.py")
    assert pairs() == {"a.py": ids(["one\ntwo\nthree\n", "\u4e2d" * 170, "\u4e2d" * 30])}


def test_a_large_tokenizer_that_truncates_and_pads_and_that_gigatoken_refuses(run):
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(70_000)}, unk_token="missing"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.enable_truncation(2)
    words.enable_padding(length=2)
    words.save("model/tokenizer.json")
    put("a.jsonl", lines(["w1 w69999 w3", "w4"]))
    assert "the slower tokenizers library" in run("a.jsonl", "--eod-token", "w9")
    assert pairs() == {"a": [[1, 69_999, 3, 9], [4, 9]]}
    put("b.txt", b"unknown")
    assert "The tokenizer fails on b.txt" in run("b.txt", "--eod-token", "w9", code=2)


@pytest.mark.parametrize("setting", ["use_regex", "single_word"])
def test_a_setting_that_gigatoken_ignores_is_found_before_any_text_shows_it(setting):
    settings = json.loads(Tokenizer.from_pretrained("openai-community/gpt2").to_str())
    part = settings["pre_tokenizer"] if setting == "use_regex" else settings["added_tokens"][0]
    part[setting] = not part[setting]
    assert not encoding.Encoder(Tokenizer.from_str(json.dumps(settings)), 0).try_gigatoken()


def test_tokenizers_takes_over_if_gigatoken_goes_wrong_inside_a_file(run, monkeypatch):
    import gigatoken

    right = gigatoken.Tokenizer.encode
    monkeypatch.setattr(gigatoken.Tokenizer, "encode", lambda self, text: right(self, text) + ("odd" in text))
    files = {"a": texts("a"), "b": texts("b") + texts("odd"), "c": ["odd"]}
    for name, documents in files.items():
        put(f"text/{name}.jsonl", lines(documents))
    assert "gigatoken differs from tokenizers on text/b.jsonl" in run("text")
    assert pairs() == {name: ids(documents) for name, documents in files.items()}


def test_letters_that_only_one_library_knows_get_the_ids_of_tokenizers():
    gpt2 = Tokenizer.from_pretrained("openai-community/gpt2")
    documents = [*texts("a", 2000), "a\U00011dc5's", "caf\u00e9", "It\u088f's"]  # Two are new in Unicode 17.
    made = encoding.Encoder(gpt2, 0).encode(documents, fast=True)
    assert made.tokens.tolist() == [token for row in ids(documents, gpt2) for token in row]


def test_the_commands_in_help(run, ask):
    put("text/a.jsonl", lines(ODD))
    put("code/a.parquet", {"content": ODD})
    for _, *words in commands_in_help("tokenize"):
        assert "gigatoken" not in ask(*words, text=True)
    expected = ids(ODD, Tokenizer.from_pretrained("openai-community/gpt2"), 50_256)
    assert pairs("data") == {"web/a": expected, "code/a": expected}


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.long
def test_kills_leave_whole_pairs_and_no_process_and_torch_is_never_imported(run, monkeypatch):
    monkeypatch.setattr(reading, "CHUNK_BYTES", 2**20)
    for name in "abcd":
        put(f"text/{name}.jsonl", lines(texts(name)) * 4000)
    put("poison/torch.py", b"import os; os._exit(9)")
    environment = os.environ | {"PYTHONPATH": f"poison{os.pathsep}{os.environ['PYTHONPATH']}"}
    command = [sys.executable, "-m", "megasamplers", "tokenize", "text", "--tokenizer", "model", "--output", "out"]
    for name, victim, how, code in (("a", 0, "SIGKILL", -9), ("b", 1, "SIGKILL", 2), ("c", 0, "SIGINT", 130)):
        with psutil.Popen([*command, "--workers", "2"], env=environment, stderr=subprocess.PIPE) as main:
            try:
                wait_for(lambda name=name: os.path.exists(f"out/.{name}.bin.partial") or main.poll() is not None)
                main.suspend()
                processes = [main, *main.children()]
                assert "Another process is writing out" in run("text", code=2)
                processes[victim].send_signal(getattr(signal, how))
            finally:
                main.resume()
            assert (main.wait(120), len(processes)) == (code, 3)
            wait_for(lambda processes=processes: all(map(has_ended, processes)))
            assert b"Traceback" not in main.stderr.read()
        assert {file.stem for file in Path("out").glob("*.bin")} == {file.stem for file in Path("out").glob("*.idx")}
    subprocess.run(command, env=environment, check=True)
    assert len(os.listdir("out")) == 9
    for name in "abcd":
        ms.write_documents("expected", ids(texts(name)))
        assert Path(f"out/{name}.bin").read_bytes() == Path("expected.bin").read_bytes() * 4000
        assert len(ms.IndexedDocuments(f"out/{name}")) == 160_000
