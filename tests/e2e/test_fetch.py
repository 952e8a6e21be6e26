"""`preftune fetch` of a model, against a stand-in for the hub."""

import json
import os
import shutil
import ssl
import subprocess
import threading
import time
from pathlib import Path

import pytest

from mock_hub import (
    ADAPTER,
    INDEX,
    NAME,
    SMALL,
    VALUES,
    WEIGHTS,
    contents,
    cut_after,
    finish,
    send_range,
    status,
)


def is_whole(snapshot):
    return contents(snapshot) == {**SMALL, WEIGHTS: VALUES}


def test_only_the_needed_files_go_into_the_standard_layout(hub, client):
    snapshot = client.fetch()
    assert snapshot == client.repository / "snapshots" / hub.commit
    assert is_whole(snapshot)
    assert all(path.readlink() == Path("../../blobs", hub.etag(path.name)) for path in snapshot.iterdir())
    assert (client.repository / "refs/main").read_text() == hub.commit
    assert (client.repository / ".no_exist" / hub.commit / "chat_template.jinja").exists()


def test_the_index_names_the_shards(hub, client):
    del hub.files[WEIGHTS]
    shards = {"one.safetensors": b"1", "two.safetensors": b"2"}
    index = {INDEX: json.dumps({"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}).encode()}
    hub.files |= shards | index
    assert contents(client.fetch()) == SMALL | shards | index


@pytest.mark.parametrize(
    "files",
    [
        SMALL | {"pytorch_model.bin": b"1"},
        SMALL | {"pytorch_model.bin.index.json": b'{"weight_map": {"a": "one.bin"}}', "one.bin": b"1"},
        ADAPTER,
        SMALL | ADAPTER,
        SMALL | ADAPTER | {WEIGHTS: b"1"},
    ],
    ids=["torch", "torch shards", "adapter", "adapter with config.json", "adapter and model"],
)
def test_other_weights_are_fetched_and_then_found_offline(hub, client, files):
    hub.files = files | {"training_args.bin": b"unused"}
    snapshot = client.fetch()
    assert contents(snapshot) == files
    assert client.fetch(HF_HUB_OFFLINE=1) == snapshot
    (snapshot / list(files)[-1]).unlink()
    assert "HF_HUB_OFFLINE" in client.fail(2, HF_HUB_OFFLINE=1)


def test_a_new_commit_downloads_only_what_changed(hub, client):
    client.fetch()
    hub.commit, hub.files["config.json"], hub.downloads = "2" * 40, b"{ }", []
    assert contents(client.fetch()) == {**SMALL, "config.json": b"{ }", WEIGHTS: VALUES}
    assert hub.downloads == [("config.json", 0)]
    assert (client.repository / "refs/main").read_text() == hub.commit


def test_a_broken_update_leaves_the_old_snapshot_in_use(hub, client):
    old = client.fetch()
    hub.commit, hub.files[WEIGHTS], hub.faults[WEIGHTS] = "2" * 40, b"new", [status(400)]
    client.fail(1)
    assert client.fetch(HF_HUB_OFFLINE=1) == old


def test_fetching_again_repairs_a_truncated_file(client):
    os.truncate(client.fetch() / WEIGHTS, 10)
    assert is_whole(client.fetch())


def test_a_broken_download_goes_on_where_it_stopped(hub, client):
    hub.faults[WEIGHTS] = [cut_after(1000), status(503), cut_after(5000)]
    assert is_whole(client.fetch())
    assert hub.starts(WEIGHTS) == [0, 1000, 1000, 6000]


def test_a_later_run_resumes_after_the_retries_ran_out(hub, client):
    hub.faults[WEIGHTS] = [cut_after(1000)] + [status(503)] * 5
    assert WEIGHTS in client.fail(1).splitlines()[-1]
    assert not (client.repository / "snapshots" / hub.commit / WEIGHTS).exists()
    assert is_whole(client.fetch())
    assert hub.starts(WEIGHTS) == [0] + [1000] * 6


@pytest.mark.parametrize("ending", ["killed", "timed out"])
def test_a_stalled_download_is_resumed(hub, client, ending):
    released = threading.Event()
    hub.faults[WEIGHTS] = [lambda request: (cut_after(1000)(request), released.wait(120))]
    if ending == "killed":
        partial = client.repository / "blobs" / f"{hub.etag(WEIGHTS)}.incomplete"
        process = client.start()
        while process.poll() is None and not (partial.exists() and partial.stat().st_size == 1000):
            time.sleep(0.01)
        process.kill()
        finish(process, -9)
    assert is_whole(client.fetch(HF_HUB_DOWNLOAD_TIMEOUT=1))
    assert hub.starts(WEIGHTS)[:2] == [0, 1000]
    released.set()


@pytest.mark.parametrize("code", [200, 206])
def test_a_server_that_ignores_the_range_does_no_harm(hub, client, code):
    everything = {"Content-Range": f"bytes 0-{len(VALUES) - 1}/{len(VALUES)}"}
    hub.faults[WEIGHTS] = [cut_after(1000), lambda request: request.reply(code, everything, VALUES)]
    assert is_whole(client.fetch())


def test_a_damaged_partial_file_is_started_afresh(hub, client):
    (client.repository / "blobs").mkdir(parents=True)
    (client.repository / "blobs" / f"{hub.etag(WEIGHTS)}.incomplete").write_bytes(b"wrong")
    assert is_whole(client.fetch())
    assert hub.starts(WEIGHTS) == [5, 0]


@pytest.mark.parametrize(
    ("name", "sent", "complaint"),
    [(WEIGHTS, VALUES[::-1], "damaged"), ("config.json", b"[]", "damaged"), ("config.json", b"{} ", "longer")],
    ids=["large", "small", "long"],
)
def test_wrong_bytes_are_not_kept(hub, client, name, sent, complaint):
    hub.faults[name] = [lambda request: request.reply(200, body=sent)]
    assert complaint in client.fail(1)
    assert not (client.repository / "blobs" / hub.etag(name)).exists()
    assert is_whole(client.fetch())


def test_processes_share_one_download(hub, client):
    hub.faults[WEIGHTS] = [lambda request: (time.sleep(0.5), send_range(request, VALUES))]
    for process in [client.start() for _ in range(3)]:
        assert is_whole(Path(finish(process, 0)[0].strip()))
    assert hub.starts(WEIGHTS) == [0]


def test_a_rate_limit_is_waited_out(hub, client):
    hub.faults["listing"] = [status(429, {"RateLimit": '"api";r=0;t=1'})]
    assert "again in 1 s" in finish(client.start(), 0)[1]


@pytest.mark.parametrize("source", ["HF_TOKEN", "HF_TOKEN_PATH", "HF_HOME"])
def test_the_token_goes_to_the_endpoint_alone(hub, client, source):
    file = client.home / "token"
    file.write_text("made-up\n")
    client.fetch(**{source: {"HF_TOKEN": "made-up", "HF_TOKEN_PATH": file, "HF_HOME": client.home}[source]})
    assert hub.tokens == {hub.site.server_port: {"Bearer made-up"}, hub.store.server_port: {None}}


@pytest.mark.parametrize(
    ("variable", "below"), [("HF_HUB_CACHE", ""), ("HF_HOME", "hub"), ("XDG_CACHE_HOME", "huggingface/hub")]
)
def test_variables_move_the_cache(client, variable, below):
    assert client.fetch(**{variable: "~/elsewhere"}).parents[2] == client.home / "elsewhere" / below


@pytest.mark.parametrize("written", ["$SCRATCH/hf", "${SCRATCH}/hf", "~/$PART/hf"])
def test_variables_inside_those_paths_are_expanded(hub, client, written):
    folder = client.home / "scratch/hf"
    folder.mkdir(parents=True)
    (folder / "mine").write_text("made-up")
    snapshot = client.fetch(HF_HOME=written, HF_TOKEN_PATH=f"{written}/mine", SCRATCH=folder.parent, PART="scratch")
    assert snapshot.parents[3] == folder
    assert hub.tokens[hub.site.server_port] == {"Bearer made-up"}


def test_no_token_is_sent_if_that_is_switched_off(hub, client):
    (client.home / "token").write_text("made-up")
    off = {"HF_HUB_DISABLE_IMPLICIT_TOKEN": 1, "HF_HOME": client.home}
    client.fetch(**off)
    assert "HF_HUB_DISABLE_IMPLICIT_TOKEN" in client.fail(2, "owner/private", HF_TOKEN="made-up", **off)
    assert hub.tokens[hub.site.server_port] == {None}


def test_lock_files_are_open_to_the_group_whatever_the_umask(client):
    before = os.umask(0o077)
    try:
        client.fetch()
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in client.cache.glob(".locks/*/*")} == {0o664}


@pytest.mark.parametrize(("page_size", "most_siblings"), [(1, 1), (1000, 1), (None, None)])
def test_files_are_listed_by_the_tree_where_the_server_has_one(hub, client, page_size, most_siblings):
    hub.page_size, hub.most_siblings = page_size, most_siblings
    os.truncate(client.fetch() / WEIGHTS, 10)
    assert is_whole(client.fetch())


def test_a_short_list_that_may_be_cut_is_not_taken_for_all_files(hub, client):
    hub.page_size = None
    hub.files |= {f"extra/{number}": b"" for number in range(1000)}
    assert "too many files" in client.fail(1)


def test_a_file_that_only_xet_serves_is_refused_before_its_download(hub, client):
    hub.sizes[WEIGHTS] = 51 * 10**9
    assert f"hf download {NAME} {WEIGHTS} --repo-type model" in client.fail(2)
    assert hub.starts(WEIGHTS) == []


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "ALL_PROXY"])
def test_proxies_are_used_unless_excepted(hub, client, dead_end, variable):
    assert is_whole(client.fetch(HF_ENDPOINT=dead_end, **{variable: hub.site.url}))
    assert is_whole(client.fetch(no_proxy="127.0.0.1", **{variable: dead_end}))


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl program to make a certificate")
def test_a_private_certificate_is_trusted_only_when_named(hub, client):
    key, certificate = client.home / "key.pem", client.home / "certificate.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=hub -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with hub.serve(tls) as site:
        assert "REQUESTS_CA_BUNDLE" in client.fail(1, HF_ENDPOINT=site.url)
        for variable in ("SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"):
            assert is_whole(client.fetch(HF_ENDPOINT=site.url, **{variable: certificate}))
        site.shutdown()


def test_offline_mode_makes_no_request(hub, client):
    assert "HF_HUB_OFFLINE" in client.fail(2, HF_HUB_OFFLINE="TRUE")
    assert not hub.tokens
    snapshot = client.fetch(HF_HUB_OFFLINE=0)
    hub.tokens.clear()
    assert client.fetch(HF_HUB_OFFLINE=1) == snapshot
    assert not hub.tokens


def test_with_no_network_there_is_one_message_and_no_retry(client, dead_end):
    (message,) = client.fail(1, HF_ENDPOINT=dead_end).splitlines()
    assert f"{dead_end} cannot be reached" in message
    assert not client.cache.exists()


def test_refusals_say_what_to_do(hub, client):
    assert "spelling" in client.fail(2, "owner/typo")
    assert "owner/model" in client.fail(2, "../tiny")
    assert "not a URL" in client.fail(2, HF_ENDPOINT="mirror")
    hub.faults["config.json"] = [status(401, {"X-Error-Code": "GatedRepo"})]
    assert "Accept its terms" in client.fail(2)
    del hub.files[WEIGHTS], hub.files["pytorch_model.bin"]
    assert "no safetensors or PyTorch weights" in client.fail(2)
    del hub.files["config.json"]
    assert "no config.json" in client.fail(2)
    hub.revision = "other"
    assert "no revision main" in client.fail(2)


@pytest.mark.parametrize("field", ["commit", "etag", "shard", "file", "redirect"])
def test_names_from_the_server_stay_inside_the_cache(hub, client, field):
    outside = "../../../../escaped"
    if field == "commit":
        hub.commit = outside
    elif field == "etag":
        hub.etags[WEIGHTS] = outside
    elif field == "shard":
        del hub.files[WEIGHTS]
        hub.files |= {INDEX: json.dumps({"weight_map": {"a": outside}}).encode(), outside: b"x"}
    elif field == "file":
        hub.files[f"additional_chat_templates/{outside}.jinja"] = b"x"
    else:
        (client.home / "local").write_bytes(VALUES)
        hub.faults[WEIGHTS] = [status(302, {"Location": (client.home / "local").as_uri()})]
    finish(client.start(), {"shard": 2, "file": 0}.get(field, 1))
    assert not list(client.home.rglob("escaped*"))


@pytest.mark.peers
def test_huggingface_hub_and_preftune_read_each_others_cache(hub, client):
    from huggingface_hub import hf_hub_download, scan_cache_dir, snapshot_download

    ours = client.fetch()
    assert Path(snapshot_download(NAME, cache_dir=client.cache, local_files_only=True)) == ours
    scan = scan_cache_dir(client.cache)
    assert not scan.warnings
    assert [set(repository.refs) for repository in scan.repos] == [{"main"}]

    cache = client.home / "theirs"
    for name in [*SMALL, WEIGHTS]:
        theirs = Path(hf_hub_download(NAME, name, cache_dir=cache, endpoint=hub.site.url, token=False)).parent
    hub.downloads.clear()
    assert "chat_template.jinja" in client.fail(2, HF_HUB_CACHE=cache, HF_HUB_OFFLINE=1)
    assert client.fetch(HF_HUB_CACHE=cache) == theirs
    assert client.fetch(HF_HUB_CACHE=cache, HF_HUB_OFFLINE=1) == theirs
    assert not hub.downloads
