"""`tfcl serve`, as a real process with a real client."""

import base64
import contextlib
import itertools
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import create_animals, create_blobs, write_images
from tfcl import Learner, UserError
from tfcl.cli.commands import learn, serve
from tfcl.common.files import lock_directory
from tfcl.serving import consistency
from tfcl.serving.http import limits

TOKEN = "test-token"
ANIMALS, ANIMAL_LABELS = create_animals()
ROWS = json.loads(ANIMALS.to_json(orient="records"))


@contextlib.contextmanager
def start_server(directory, allows_updates=True):
    """Yields a client, whose `process` is the server."""
    command = [sys.executable, "-m", "tfcl.serve", f"--model_dir={directory}", "--port=0"]
    environment = os.environ | {"TFCL_TOKEN": TOKEN * allows_updates}
    with subprocess.Popen(
        command + ["--allow_updates"] * allows_updates,
        stdout=subprocess.PIPE,
        text=True,
        env=environment,
    ) as process:
        try:
            url = process.stdout.readline().split()[-1]
            headers = {"Authorization": f"Bearer {TOKEN}"}
            with httpx2.Client(
                base_url=url, headers=headers, timeout=120, trust_env=False
            ) as client:
                client.process = process
                yield client
        finally:
            process.kill()


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture(scope="module")
def table_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("table")
    Learner().fit(ANIMALS, ANIMAL_LABELS).save(directory)
    return directory


@pytest.fixture(scope="module")
def client(table_directory):
    with start_server(table_directory) as table_client:
        yield table_client


pytestmark = pytest.mark.xdist_group("http")


def test_concurrent_rows_get_the_learners_outputs_in_fewer_batches(client, table_directory):
    expected = Learner.load(table_directory).outputs(ANIMALS)
    bodies = [{"inputs": [row], "top_k": 1 + index % 2} for index, row in enumerate(ROWS)]
    with ThreadPoolExecutor(16) as pool:
        responses = list(pool.map(lambda body: client.post("/predict", json=body), bodies))
    predictions = [response.json()["predictions"][0] for response in responses]
    assert [p["label"] for p in predictions] == expected["label"].tolist()
    for name, values in (
        ("probability", expected["probabilities"].max(1)),
        ("typicality", expected["typicality"]),
    ):
        np.testing.assert_allclose([p[name] for p in predictions], values, atol=1e-3)
    assert ["top" in p for p in predictions[:2]] == [False, True]
    metrics = dict(
        line.split() for line in client.get("/metrics").text.splitlines() if line[0] != "#"
    )
    assert float(metrics["tfcl_batches"]) < len(ROWS)


def test_reject_and_explain(client):
    inputs = [ROWS[1] | {"body mass": 1e9}, ROWS[1]]
    response = client.post("/predict?reject=0.001", json={"inputs": inputs, "explain": 2})
    outlier, typical = response.json()["predictions"]
    assert (outlier["label"], typical["label"]) == (None, ANIMAL_LABELS[1])
    assert {reason["column"] for reason in typical["reasons"]} == {"body mass", "habitat"}


@pytest.mark.parametrize(
    ("path", "body", "status", "field"),
    [
        ("/predict", {"inputs": [ROWS[0] | {"age": "old"}]}, 422, "inputs.0.age"),
        ("/predict", {"inputs": [{"age": 1}]}, 422, "inputs.0.body mass"),
        ("/predict", {"inputs": ROWS[:1], "top_k": 0}, 422, "top_k"),
        ("/predict", {"inputs": []}, 422, "inputs"),
        ("/predict", {"inputs": ROWS[:1] * (limits.MAX_SAMPLES + 1)}, 413, "inputs"),
        ("/learn", {"inputs": ROWS[:2], "labels": ["cat"]}, 422, "labels"),
        ("/learn", {"inputs": ROWS[:1], "labels": ["CAT"]}, 422, "labels"),
        ("/learn", {"inputs": [ROWS[0] | {"agee": 1}], "labels": ["cat"]}, 422, "inputs.0.agee"),
        ("/remove", {"inputs": ROWS[:1], "labels": ["dog"]}, 422, "labels"),
    ],
)
def test_bad_input_names_its_field_and_changes_nothing(path, body, status, field, client):
    revision = client.get("/model").json()["revision"]
    response = client.post(path, json=body)
    assert (response.status_code, field in response.json()["detail"]) == (status, True)
    assert client.get("/model").json()["revision"] == revision


def test_large_body_is_rejected_with_and_without_a_declared_length(client):
    chunks = [bytes(2**20)] * (limits.MAX_BODY_BYTES // 2**20 + 1)
    for content in (b"".join(chunks), iter(chunks)):
        assert client.post("/predict", content=content).status_code == 413


def test_token_is_required_except_for_health(client):
    statuses = {
        path: client.get(path, headers={"Authorization": "Bearer wrong"}).status_code
        for path in ("/predict", "/learn", "/model", "/metrics", "/health")
    }
    assert statuses == dict.fromkeys(statuses, 401) | {"/health": 200}


@pytest.mark.parametrize("flag", ["--allow_updates", "--host=0.0.0.0"])
def test_server_does_not_start_without_a_token(flag, table_directory, monkeypatch):
    monkeypatch.delenv("TFCL_TOKEN", raising=False)
    with pytest.raises(UserError, match=f"{flag} needs .* TFCL_TOKEN"):
        serve.main([f"--model_dir={table_directory}", flag])


def test_updates_count_once_in_a_history_of_constant_size(client, table_directory):
    body = {"inputs": ROWS[:2], "labels": ANIMAL_LABELS[:2].tolist()}
    sample_count = client.get("/model").json()["samples"]
    for index in range(4):
        headers = {"Idempotency-Key": f"key {index}"}
        first, second = (client.post("/learn", json=body, headers=headers).json() for _ in "ab")
        assert first == second == {"revision": Learner.load(table_directory)._model.revision}
        if index % 2:
            assert client.post("/remove", json=body).status_code == 200
    assert client.post("/remove", json=body, headers=headers).status_code == 409
    description = client.get("/model").json()
    assert description["samples"] == sample_count + 4
    assert (len(description["tasks"]), len(description["edits"])) == (2, 1)


def test_full_queue_of_updates_gets_429_and_delays_no_prediction(client, table_directory):
    body = {"inputs": ROWS[:1], "labels": ["dog"]}
    with (
        ThreadPoolExecutor(limits.MAX_PENDING_UPDATES + 1) as pool,
        lock_directory(table_directory),
    ):
        futures = [
            pool.submit(client.post, "/remove", json=body)
            for _ in range(limits.MAX_PENDING_UPDATES + 1)
        ]
        wait_until(lambda: any(future.done() for future in futures))
        assert client.post("/predict", json={"inputs": ROWS[:1]}).status_code == 200
    assert sorted(future.result().status_code for future in futures)[-2:] == [422, 429]


def test_schemathesis_finds_no_server_error(client, tmp_path):
    schemas = client.get("/openapi.json").json()["components"]["schemas"]
    assert list(schemas["PredictRow"]["properties"]) == ANIMALS.columns.tolist()
    command = [
        sys.executable,
        "-c",
        "from schemathesis.cli import schemathesis; schemathesis()",
        "run",
    ]
    command += [f"{client.base_url}/openapi.json", "--header", f"Authorization: Bearer {TOKEN}"]
    command += ["--checks=not_a_server_error,response_schema_conformance", "--seed=0"]
    command += ["--max-examples=15", "--phases=fuzzing", "--suppress-health-check=all"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout


def test_replica_follows_the_directory_and_survives_a_broken_one(tmp_path):
    x, y = create_blobs("abc")
    learner = Learner("slda").fit(x[:80], y[:80])
    learner.save(tmp_path)
    with start_server(tmp_path, allows_updates=False) as replica:

        def predict_last():
            return replica.post("/predict", json={"inputs": x[-1:].tolist()}).json()["predictions"][
                0
            ]

        assert replica.post("/learn", json={}).status_code == 403
        assert replica.get("/model", headers={"Host": "example.invalid"}).status_code == 403
        assert (
            replica.post("/predict", json={"inputs": x[:1].tolist(), "reject": 0}).status_code
            == 422
        )
        learner.partial_fit(x[80:], y[80:]).save(tmp_path)
        wait_until(lambda: predict_last()["label"] == "c")
        (tmp_path / "model.json").write_text("{")
        time.sleep(0.6)
        assert predict_last()["label"] == "c"
        learner.relabel({"c": "d"}).save(tmp_path, overwrite=True)
        wait_until(lambda: predict_last()["label"] == "d")


def test_kills_lose_no_acknowledged_update_and_small_updates_write_little(tmp_path, rng):
    y = np.repeat(np.arange(300), 12)
    Learner().fit(rng.normal(size=(len(y), 300)), y).save(tmp_path)
    update_count = 0
    for delay in (0.3, 0.7, None):
        with start_server(tmp_path) as client, ThreadPoolExecutor(1) as pool:
            names = set(tmp_path.iterdir())
            if delay:
                pool.submit(lambda delay=delay: time.sleep(delay) or client.process.kill())
            with contextlib.suppress(httpx2.TransportError):
                for index in itertools.count(update_count) if delay else [update_count]:
                    body = {"inputs": [np.full(300, index / 99).tolist()], "labels": [index]}
                    client.post(
                        "/learn", json=body, headers={"Idempotency-Key": str(index)}
                    ).raise_for_status()
                    update_count += 1
    assert sum(task["samples"] for task in Learner.load(tmp_path).tasks) == len(y) + update_count
    new_size, size = (
        sum(p.stat().st_size for p in set(tmp_path.iterdir()) - skipped)
        for skipped in (names, set())
    )
    assert new_size < size / 3


def test_photos_are_uploaded_and_the_export_is_current_after_shutdown(tmp_path):
    paths = sorted(write_images(tmp_path / "photos", {"a": 40, "b": 120, "c": 220}).rglob("*.png"))
    learner = Learner().fit(paths[:12], list("aaaaaabbbbbb"))
    learner.save(tmp_path / "model")
    learner.export(tmp_path / "model/saved_model")
    uploads = [("files", (path.name, path.read_bytes())) for path in paths[12:]]
    with start_server(tmp_path / "model") as client:
        for _ in range(2):
            client.post("/learn", files=uploads, data={"labels": ["c"] * 6}).raise_for_status()
        assert client.get("/model").json()["samples"] == 18
        inputs = [base64.b64encode(paths[-1].read_bytes()).decode()]
        for request in ({"files": uploads[:1]}, {"json": {"inputs": inputs}}):
            assert client.post("/predict", **request).json()["predictions"][0]["label"] == "c"
        for request in (
            {"files": [("files", ("a.png", b"?"))]},
            {"json": {"inputs": [str(paths[0])]}},
        ):
            assert client.post("/predict", **request).status_code == 422
        client.process.terminate()
        client.process.wait()
    assert len(tf.saved_model.load(tmp_path / "model/saved_model").classes()) == 3


def test_texts_are_never_paths(sentence_encoder, tmp_path):
    learner = Learner(extractor=sentence_encoder).fit(
        ["cafe", "cafes", "lost", "card"], [0, 0, 1, 1]
    )
    learner.save(tmp_path / "model")
    texts = ["cafe", "photo.jpg", "lost"]
    with start_server(tmp_path / "model") as client:
        predictions = client.post("/predict", json={"inputs": texts}).json()["predictions"]
        assert [p["label"] for p in predictions] == learner.predict(texts).tolist()
        assert client.post("/predict", json={"inputs": ["a" * 600_000] * 2}).status_code == 413


def test_ids_and_weights_of_rows_are_used(tmp_path, monkeypatch):
    monkeypatch.setattr(consistency, "refresh_export", lambda *_: None)
    frame = ANIMALS.assign(key=range(len(ANIMALS)), weight=1.0, kind=ANIMAL_LABELS)
    frame.to_csv(tmp_path / "a.csv", index=False)
    flags = ["--label_column=kind", "--id_column=key", "--weight_column=weight"]
    learn.main([f"--model_dir={tmp_path / 'model'}", f"--dataset={tmp_path / 'a.csv'}", *flags])
    inputs = [ROWS[0] | {"key": 500, "weight": 9}]
    with start_server(tmp_path / "model") as client:
        for path, label, status, total_weight in (
            ("/learn", "None", 200, 129),
            ("/learn", "None", 200, 129),
            ("/learn", "cat", 422, 129),
            ("/remove", "None", 200, 120),
            ("/learn", "cat", 200, 129),
        ):
            assert (
                client.post(path, json={"inputs": inputs, "labels": [label]}).status_code == status
            )
            assert (
                Learner.load(tmp_path / "model").method_.state.class_weights.sum() == total_weight
            )
