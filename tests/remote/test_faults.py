"""A fault that may pass is waited out, any other is named at once, and neither becomes tokens or shows a secret."""

import base64
import json
import logging
import os
import socket
import sys
import traceback
from pathlib import Path

import aiohttp
import pytest
from omegaconf import OmegaConf

import megasamplers as ms
from megasamplers.cli import main
from megasamplers.config.overrides import with_overrides
from megasamplers.corpus import sharing
from megasamplers.loading import ahead
from megasamplers.remote import patience
from tests.support.bucket import new_name
from tests.support.processes import run_ranks
from tests.support.remote import batches, loader_at, plain
from tests.support.shards import write_unique

SECRET = "Hush0Hush1Hush2"
schemes = pytest.mark.parametrize("scheme", ["s3", "http"])


@schemes
def test_a_bad_network_gives_the_same_tokens(bucket, scheme):
    bucket.set(faults=0.1)
    assert batches(loader_at(getattr(bucket, scheme)), 40) == batches(loader_at("."), 40)


def test_an_outage_is_waited_out_and_logged(bucket, monkeypatch, caplog):
    monkeypatch.setattr(ahead, "_BETWEEN_LINES", 0.3)
    monkeypatch.setattr(ahead, "_WORTH_A_LINE", 0.1)
    monkeypatch.setattr(sharing, "_BETWEEN_LINES", 0.1)

    def until_logged(text):
        def back(record):
            if text in record.getMessage():
                bucket.set(gone=False)
            return True

        bucket.set(gone=True)
        monkeypatch.setattr(ahead.logger, "filters", [back])

    until_logged("Listed 0 of 2 paths.")
    walk = iter(loader_at(bucket.s3))
    seen = [plain(next(walk))]
    until_logged("still waiting")
    assert seen + [plain(batch) for batch in walk] == batches(loader_at("."), 60)
    assert any(line.startswith("Training has waited") and line.endswith("s for storage.") for line in caplog.messages)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_outage_for_good_is_an_error_and_the_run_can_go_on(bucket, monkeypatch, workers):
    loader, seen = loader_at(bucket.s3, num_workers=workers, persistent_workers=bool(workers)), []
    with pytest.raises(ms.SamplerConfigError, match=rf"Can't read {bucket.s3}/\w+/\w.bin: it has failed for"):
        for batch in loader:
            seen.append(plain(batch))
            bucket.set(gone=True)
            monkeypatch.setattr(patience, "SECONDS", 0.3)
    bucket.set(gone=False)
    assert loader.state_dict()["consumed_samples"] == 5 * len(seen)
    assert seen + batches(loader, 2) == batches(loader_at("."), len(seen) + 2)
    bucket.set(gone=True)
    with pytest.raises(ms.SamplerConfigError, match="it has failed for"):  # Not an empty pass.
        next(iter(loader))


def test_a_refused_connection_is_tried_again(bucket, monkeypatch):
    monkeypatch.setattr(patience, "SECONDS", 0.2)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        for root, options in ((bucket.s3, {"endpoint_url": endpoint}), (endpoint, None)):
            with pytest.raises(ms.SamplerConfigError, match="it has failed for"):
                loader_at(root, storage_options=options)


def test_what_is_wrong_from_the_start_is_named_with_no_second_try(bucket):
    def check(path, message, requests):
        bucket.set(requests=0)
        with pytest.raises(ms.SamplerConfigError, match=message):
            loader_at("", data_path=path)
        assert bucket.state.requests == requests

    check(f"s3://{new_name()}/web", "no such bucket", 1)
    check(f"{bucket.s3}/wbe", f"There is no folder, file or .bin/.idx pair at {bucket.s3}/wbe", 1)
    check(f"{bucket.http}/wbe", "There is no folder", 2)
    check("s4://data/web", "no client for s4://", 0)
    write_unique("large", 4, 20_000, "npy")
    bucket.set(no_ranges=True)
    check(f"{bucket.http}/large.npy", "doesn't answer requests for a range", 2)
    bucket.set(password=b"unknown")
    check(f"{bucket.s3}/web", "access is denied", 4)  # A listing, and then the name itself, with and without .idx.
    check(f"{bucket.http}/web", "access is denied", 2)


def test_without_s3fs_the_error_names_the_extra(bucket):
    def without(_):
        from fsspec.registry import _registry

        _registry.pop("s3", None)
        sys.modules["s3fs"] = None
        with pytest.raises(ms.SamplerConfigError, match=r'pip install "megasamplers\[s3\]"'):
            loader_at(bucket.s3)

    run_ranks(1, without, process_group=False)


@schemes
@pytest.mark.parametrize(("size", "message"), [(6404, "has changed"), (8, "has changed"), (None, "no such")])
def test_an_object_that_is_replaced_or_removed_never_becomes_tokens(bucket, scheme, size, message):
    loader, wanted, seen = loader_at(getattr(bucket, scheme)), batches(loader_at("."), 60), []
    with pytest.raises(ms.SamplerConfigError, match=f"code/c.bin.* {message}"):
        for batch in loader:
            seen.append(plain(batch))
            if len(seen) == 1:
                Path("other").write_bytes(bytes(size or 0))
                os.replace("other", "code/c.bin") if size else os.remove("code/c.bin")
    assert seen == wanted[: len(seen)]


def test_another_size_is_noticed_in_a_store_without_etags(bucket):
    write_unique("other/a", 4, 1601, "npy")
    loader = loader_at("", data_path=f"file://{os.getcwd()}/other")
    write_unique("other/a", 5, 1701, "npy")
    with pytest.raises(ms.SamplerConfigError, match=r"a\.npy has changed"):
        batches(loader, 1)


@pytest.mark.parametrize("sign", ",;'@")
def test_a_password_with_a_sign_in_it_is_sent_whole_and_not_saved(bucket, sign):
    password = f"{SECRET}{sign}{SECRET}"
    bucket.set(password=base64.b64encode(f"me:{password}".encode()))
    loader = loader_at("", data_path=f"1,{bucket.http.replace('//', f'//me:{password}@')}/web")
    assert loader.dataset.shards.names == [f"{bucket.http}/web/{name}" for name in "ab"]


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("s3://key:12/secret@data/m@n", "s3://data/m@n"),
        ("http://host:80,http://me:word@host", "http://host:80,http://host"),
        ("{s3://data:all,s3://key:secret@data/a:all}", "{s3://data:all,s3://data/a:all}"),
        *((text, text) for text in ("http://host:80/m@n", "hdfs://host:80/m@n", "{s3://data:0.5,web/m@n:0.5}")),
    ],
)
def test_a_password_is_told_from_a_port_and_a_weight(text, left):
    assert str(ms.SamplerConfigError(text)) == left


@pytest.mark.filterwarnings("ignore:.*auth.* deprecated")
def test_options_reach_their_client_as_they_were_given(bucket):
    wanted = batches(loader_at("."), 1)
    options = {"s3": {"key": SECRET, "secret": SECRET}, "http": {"auth": aiohttp.BasicAuth("me", SECRET)}}
    for root, sent in ((bucket.s3.replace("s3:", "s3a:"), SECRET), (bucket.http, options["http"]["auth"].encode())):
        bucket.set(password=sent.encode())
        assert batches(loader_at(root, storage_options=options), 1) == wanted


@pytest.mark.long
@pytest.mark.parametrize("way", ["options", "by scheme", "in the URL", "password", "signature", "list"])
def test_secrets_reach_the_store_and_nothing_else(bucket, monkeypatch, caplog, way):
    root, query, keys, sent = bucket.s3, "", {}, SECRET
    if way in ("options", "by scheme"):
        options = {"key": SECRET, "secret": SECRET[::-1]}
        keys = {"storage_options": options if way == "options" else {"s3": options, "https": {}}}
    elif way == "signature":
        root, query = bucket.http, f"?sig={SECRET}"
    elif way == "password":
        root, sent = bucket.http.replace("//", f"//me:{SECRET}@"), base64.b64encode(f"me:{SECRET}".encode()).decode()
    else:
        root = root.replace("//", f"//{SECRET}:a/{SECRET[::-1]}@")
    bucket.set(password=sent.encode())
    web, code = (f"{root}/{path}{query}" for path in ("web/a", "code/c"))
    Path("blend.txt").write_text(f"1 {web}\n1 {code}\n")
    keys |= {"data_path": "blend.txt" if way == "list" else f"1 {web} 1 {code}", "exclude": {web: [1]}}
    with caplog.at_level(logging.INFO):
        batches(first := loader_at("", **keys, stages={1000: {web: 1}}), 2)
        batches(second := loader_at("", first.state_dict(), **keys | {"data_path": web}), 2)
    direct = ms.Corpus.from_config(OmegaConf.create(keys | {"data_path": [web], "seq_length": 16}))
    shown = [first, first.dataset, first.dataset.sources, first.progress(), direct, caplog.text]
    shown += [
        json.dumps(second.state_dict()),
        second.batch_sampler.order.account.shards,
        vars(first.dataset.shards.file_of(0).data),
    ]

    def fails(attempt):
        with pytest.raises(ms.SamplerConfigError) as caught:
            attempt()
        shown.extend(traceback.format_exception(caught.value))

    fails(lambda: loader_at("", **keys, weights={f"{root}/wbe{query}": 1}))
    fails(lambda: loader_at("", **keys | {"data_path": f"1 2 {web}"}))
    fails(lambda: ms.build_dataloader(None, [keys]))
    bucket.set(password=b"another")
    fails(lambda: next(iter(second)))
    monkeypatch.setattr(patience, "SECONDS", 0)
    bucket.set(gone=True)
    fails(lambda: loader_at("", **keys))
    assert [one for one in map(str, shown) if SECRET[:5] in one or SECRET[::-1][:5] in one] == []


@pytest.mark.parametrize("command", [["plan"], ["megatron"]], ids=str)
@pytest.mark.parametrize(
    "words",
    [
        ["storage_options={secret:", f"{SECRET}}}"],
        [f"storage_options={{secret: !{SECRET} a}}"],
        [f"storage_options.secret=!{SECRET}"],
        [f"storage_options.secret=${{{SECRET}"],
        [f"storage_option={{secret:{SECRET}}}"],
        [f"storage_options={{secret:{SECRET}}}", "sed=1"],
    ],
)
def test_a_command_line_that_is_mistyped_shows_no_secret(bucket, capsys, monkeypatch, command, words):
    for name in ("argv", "path"):  # The launcher sets these for its script.
        monkeypatch.setattr(sys, name, [*getattr(sys, name)])
    Path("script.py").touch()
    assert main([*command, "name=corpus", *words, *["script.py"] * (command == ["megatron"])]) == 2
    assert SECRET not in "".join(capsys.readouterr())


def test_a_config_file_that_is_mistyped_shows_no_secret(tmp_path, capsys):
    (path := tmp_path / "data.yaml").write_text(f"storage_options:\n  secret: !{SECRET}\n")
    assert main(["plan", str(path)]) == 2
    assert "line 2" in (error := capsys.readouterr().err) and SECRET not in error


def test_urls_in_a_mapping_on_the_command_line():
    words = ["sources={web:s3://k:s/t@data/web,code:http://127.0.0.1:8000/code}", "exclude={s3://data/a:all}"]
    words += ["storage_options={endpoint_url:http://127.0.0.1:9000,secret:'a:b'}", "weights={s3://data:0.5}"]
    assert with_overrides({}, words) == {
        "sources": {"web": "s3://k:s/t@data/web", "code": "http://127.0.0.1:8000/code"},
        "exclude": {"s3://data/a": "all"},
        "storage_options": {"endpoint_url": "http://127.0.0.1:9000", "secret": "a:b"},
        "weights": {"s3://data": 0.5},
    }
