"""Lists of sources, as people write them."""

import gzip
import json

import pytest

import megasamplers as ms
from megasamplers.corpus.lists.data_path import Entry, read_entries
from tests.support.corpora import documents, write_pair, write_sources


@pytest.fixture(autouse=True)
def sources(tmp_path, monkeypatch):
    (tmp_path / "my data").mkdir()
    write_sources(tmp_path, a=100, **{"my data/b 2": 200})
    monkeypatch.chdir(tmp_path)


B = "my data/b 2"
TEXTS = [
    f"0.25 a 0.75 {B}",
    f"0.25, a.bin, 0.75, {B}.idx,",
    f"[0.25, 'a', 0.75, \"{B}\"]",
    f"# weight, path\r\n0.25\ta  # the web\r\n\r\n.75 {B}\r\n",
    f"0.125 a\n0.75 {B}\n0.125 ./a.bin",
    f"0.25 a web\n0.75 {B} code\n",
    f"0.25 0:1 a web\n0.75 0:1 {B} 'the stack'\n",
    f"['0.25', 'a', '0.75', '{B}']",
    f"0.25 a \\\n  0.75 {B}",
    f"a,0.25\n{B},0.75",
    f'"TRAIN: 0.25 0:1 a, 0.75 0:1 {B}"',
    f"{{a: 0.25, {B}: 0.75}}",
    f"(['a', '{B}'], [0.25, 0.75])",
    f"sep=;\nOur mix for 2025;;\n;;\nweight;path;label\n0,25;a;common crawl\n0,75;{B};code\n",
    f"Our mix\n0.25 a\n0.75 {B}",
    f"0.25,a,2023\n0.75,{B},2024",
]


@pytest.mark.parametrize(
    "data_path",
    [
        *TEXTS,
        [0.25, "a", "0.75", B],
        [[0.25, "a"], [0.75, B]],
        (["a", B], [0.25, 0.75]),
        {"a.idx": 0.25, B: "0.75"},
        {"train": [0.25, "a", 0.75, B], "test": ["a"]},
    ],
    ids=str,
)
def test_every_spelling_is_the_same_corpus(data_path, tmp_path):
    (tmp_path / "blend.txt").write_bytes(b"\xef\xbb\xbf" + str(data_path).encode())
    (tmp_path / "blend.json").write_text(json.dumps(data_path))
    for given in (data_path, tmp_path / "blend.json", *(["blend.txt"] if isinstance(data_path, str) else [])):
        assert ms.Corpus.from_data_path(given, 8).weights == {"a": 0.25, B: 0.75}


def test_prefixes_alone_count_by_size_and_twice_as_much_if_repeated():
    plain = ms.Corpus.from_data_path(f"a {B}", 8)
    assert (plain.names, plain.weights) == (["a", B], None)
    assert ms.Corpus.from_data_path(["a", B, "a"], 8).weights == {"a": 2 * plain.sizes[0], B: plain.sizes[1]}


def test_a_file_of_ranges_gives_each_part_its_documents():
    text = f'"TRAIN: 0.3 0:0.969 a, 0.7 0:0.5 {B}, 0.1 0.6:0.9 {B}"\n"VALID: 1 0.969:1 a"'
    ranges = [
        [one.document_range for one in ms.Corpus.from_data_path(text, 4, part=part).sources.values()]
        for part in ("train", "valid")
    ]
    assert ranges == [[(0, 97), (0, 100), (120, 180)], [(97, 100)]]


def test_a_label_stands_for_its_sources_and_weights_override_only_what_they_name(tmp_path):
    write_pair(tmp_path / "c", documents(9))
    text = f"1 a web\n3 {B} web\n5 c code"
    assert ms.Corpus.from_data_path(text, 8, weights={"web": 2}).weights == {"a": 0.5, B: 1.5, "c": 5}
    assert ms.Corpus.from_data_path(text, 8, weights={"b 2": 0, tmp_path / "c.bin": 1}).weights == {
        "a": 1,
        B: 0,
        "c": 1,
    }


@pytest.mark.parametrize(
    "weights", [{"web": 0.7, "code": 0.3}, {"web": 0.33, "code": 0.66}, {"web": 70, "code": 30}, {"web": 1}]
)
def test_shares_beside_a_forgotten_count_of_tokens_are_refused(tmp_path, weights):
    write_pair(tmp_path / "c", documents(9))
    text, config = f"5e9 a web\n3e9 {B} code\n4e9 c math", {"name": "corpus", "micro_batch_size": 1, "seq_length": 8}
    for data, keys in ((None, {"data_path": text}), (ms.Corpus.from_data_path(text, 8), {})):
        with pytest.raises(ms.SamplerConfigError, match="none for math, which keeps its weight of 4000000000"):
            ms.build_sampler(config, data, weights=weights, **keys)
    assert ms.Corpus.from_data_path(text, 8, weights={"code": 0} | weights | {"math": 4e9}).weights["c"] == 4e9


def test_a_small_weight_or_one_on_the_same_scale_overrides_only_its_source():
    assert ms.Corpus.from_data_path(f"5e9 a 3e9 {B}", 8, weights={"a": 1000}).weights == {"a": 1000, B: 3e9}
    assert ms.Corpus.from_data_path(f"5 a 98 {B}", 8, weights={"a": 1}).weights == {"a": 1, B: 98}


def test_a_tiny_source_is_an_error_unless_it_has_no_weight_or_is_held_out(tmp_path):
    write_pair(tmp_path / "tiny", documents(2, longest=2))
    for data_path in ("a tiny", "1 a 1 tiny"):
        with pytest.raises(ms.SamplerConfigError, match="tiny has too few tokens"):
            ms.Corpus.from_data_path(data_path, 8)
        config = {"name": "corpus", "data_path": data_path, "seq_length": 8, "micro_batch_size": 4}
        assert {
            n for batch in ms.build_dataloader(None, config, weights={"tiny": 0}) for n in batch["dataset_id"].tolist()
        } == {0}
        with pytest.warns(UserWarning, match="tiny.* is left out"):
            assert ms.build_dataloader(
                None, config, split="9,1", part="valid", weights={"tiny": 2, "a": 1}
            ).dataset.names == ["a"]


@pytest.mark.parametrize(
    ("data_path", "options", "message"),
    [
        ("0.3 a 0.7 my data/missing file", {}, "no my data/missing file.idx"),
        ("0.3 a data/missing", {}, "no data/missing.idx"),
        ("a missing", {}, "no missing.idx"),
        (f"0.3 a\n{B}", {}, "no weight"),
        ("0,3 a", {}, "point for decimals"),
        ("0,3;a;web", {}, "point for decimals"),
        ("1 a common crawl", {}, "one-word label"),
        ("1 0:1 a 1 0:1 a missing", {}, "no missing.idx"),
        ("a\x1bc", {}, r"no a\\x1bc.idx"),
        ("1 a 2", {}, "no path after"),
        ("-1 a", {}, "negative"),
        ("0 a", {}, "no source any weight"),
        ("# nothing", {}, "names no source"),
        ("1 0.5:0.2 a", {}, "must ascend"),
        ("1 0:0.5 a", {"split": "9,1"}, "Keep one"),
        ("a", {"part": "valid"}, "Set split"),
        ("TRAIN: 1 a", {"part": "valid"}, "Set split"),
        ("a", {"split": "9,1,0", "part": "test"}, "no documents"),
        ("a", {"split": "1,1,1,1"}, "shares of train"),
        (f"a {B}", {"weights": {"a": 0.5}}, "has none for my data"),
        ("a", {"weights": {"z": 1}}, "not a source"),
        ("a", {"multiple": 4}, "not an option of packing=chunk"),
    ],
)
def test_what_is_in_doubt_is_refused(data_path, options, message):
    with pytest.raises(ms.SamplerConfigError, match=message):
        ms.Corpus.from_data_path(data_path, 8, **options)


def test_two_spellings_of_an_accent_are_one_label():
    corpus = ms.Corpus.from_data_path(f"1 a caf\u00e9\n3 {B} cafe\u0301", 8, weights={"caf\u00e9": 8})
    assert list(corpus.weights.values()) == [2, 6]


@pytest.fixture
def shards(tmp_path):
    for folder in ("web", "code", "a"):
        (tmp_path / folder).mkdir()
    for name in ("web/0.npy", "web/1.ds", "bare.bin", "tokens.u32"):
        (tmp_path / name).write_bytes(b"\1\0\0\0")
    (tmp_path / "raw.jsonl.gz").write_bytes(gzip.compress(b'{"text": "Hello"}\n'))
    (tmp_path / "raw.json").write_text('{"text": "Hello"}\n{"text": "again"}\n')
    (tmp_path / "trainer.yaml").write_text("seed: 1\nmodel:\n  data: {data_prefix: [a]}\n")


def read(data_path, part="train"):
    return read_entries(data_path, None, part)


@pytest.mark.parametrize(
    "path",
    [
        "web",
        "web/",
        "web/**/*.ds",
        "web/[0-9].npy",
        "[vw]eb/?.ds",
        "my data/*_[01]",
        "web/1.ds",
        "bare.bin",
        "tokens.u32",
    ],
)
def test_shards_are_a_source_in_every_form(shards, path):
    one = Entry(path, paths=(path,))
    assert read(path) == read([path]) == read(f"[{path}]") == read(([path], None)) == [one]
    assert read(f"a {path}") == [Entry("a"), one]  # The prefix wins over the folder a.
    for form in (f"[1, {path}, 2, a]", f"1 {path}\n2 a", f"{path},1\na,2", {path: 1, "a": 2}, ([path, "a"], [1, 2])):
        assert read(form) == [one._replace(weight=1), Entry("a", 2)]
    assert read(f"TRAIN: 1 0:0.5 {path}") == [one._replace(weight=1, share=(0, 0.5))]
    assert read(f"1 {path} code") == [one._replace(weight=1, label="code")]


@pytest.mark.parametrize(
    "text",
    [
        "web,web/0.npy\ncode,a\n\n# More\nweb,web/1.ds",
        "web/0.npy web\na.bin code\nweb/1.ds web",
        "The mix,\nlabel,path\nweb,web/0.npy\ncode,a\nweb,web/1.ds",
    ],
)
def test_unweighted_lines_with_one_label_are_one_source(shards, text):
    assert read(text) == [Entry("web", paths=("web/0.npy", "web/1.ds")), Entry("code", paths=("a",))]


def test_a_header_can_say_that_numbers_are_labels():
    assert read(f"label,path\n2023,a\n2023,{B}") == [Entry("2023", paths=("a", B))]


def test_named_groups_together_are_the_valid_part():
    text = f'"VALID_c++: 1 0.9:1 a" "VALID_go: 2 0.8:1 {B}"'
    expected = [Entry("a", 1, (0.9, 1)), Entry(B, 2, (0.8, 1))]
    assert read(text, "valid") == read(f'"TRAIN: 1 0:0.9 a"\n{text}', "valid") == expected


@pytest.mark.parametrize(
    ("data_path", "message"),
    [
        ("raw.jsonl.gz", "text data.*Tokenize"),
        ("1 a 1 *.jsonl.gz", "text data.*Tokenize"),
        ("raw.json", "text data.*Tokenize"),
        ("trainer.yaml", "trainer's whole config"),
        ("1 a 1 trainer.yaml", "give it alone"),
        ("web,x/{TOKENIZER}/0.npy\nweb,x/{TOKENIZER}/1.npy", "Line 1.*placeholder {TOKENIZER}"),
        ("{TOKENIZER}/*.npy", "placeholder {TOKENIZER}"),
        ("web,web/0.npy\nweb,web/9.npy", "Line 2.*no web/9.npy"),
        ("0.3 missing\n0.7 a", "Line 1.*no missing.idx"),
        ("missing\na\nweb", "Line 1.*no missing.idx"),
        (f"missing\n{B}", "Line 1.*no missing.idx"),
        ("weight,path\n1,a\nNaN,web", "Line 3.*not a number"),
        ("weight,path,label,notes\n1,a,web,new", "Line 2.*too many columns"),
        ("30%,a\n70%,web/", "Line 1"),
        ("1;a\n1,500;web", "Line 2.*1.500 or 1500"),
        ("web code\ncode web", "Line 1.*either column"),
        ((["a", "web"], [1]), "2 paths and 1 weights"),
        ([(["a", "web"], [1, 2]), (["code", "web"], [1, 2])], "no path between"),
        pytest.param("a\n" * 4_000_000, "over 1,048,576 words", id="4 million lines"),
    ],
)
def test_a_list_that_cannot_be_read_gets_its_cause(shards, data_path, message):
    with pytest.raises(ms.SamplerConfigError, match=message):
        read(data_path)
