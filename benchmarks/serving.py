"""Measures `tfcl serve` on loopback.

python -m benchmarks.serving throughput|kills|endurance TABLE.csv
python -m benchmarks.serving photos DIRECTORY_OF_CLASSES
"""

import contextlib
import http.client
import itertools
import json
import os
import secrets
import subprocess
import sys
import tempfile
import threading
import time
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

from tfcl import Learner

TOKEN = secrets.token_hex()


class Server(contextlib.AbstractContextManager):
    """A server's process, with a connection for each thread."""

    def __init__(self, module, *arguments):
        self.process = subprocess.Popen(
            [sys.executable, "-m", module, *arguments],
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"TFCL_TOKEN": TOKEN},
        )
        self._port = int(self.process.stdout.readline().rpartition(":")[2])
        self._local = threading.local()

    def post(self, path, key="", **body):
        if not hasattr(self._local, "connection"):
            self._local.connection = http.client.HTTPConnection("127.0.0.1", self._port)
        headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"}
        started = time.perf_counter()
        self._local.connection.request(
            "POST", path, json.dumps(body), headers | {"Idempotency-Key": key}
        )
        response = self._local.connection.getresponse()
        content = response.read()
        if response.status != 200:
            raise RuntimeError(content)
        return time.perf_counter() - started

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()


def start_tfcl(directory):
    return Server("tfcl.serve", f"--model_dir={directory}", "--port=0", "--allow_updates")


def save_table_model(path, directory):
    """Fits half of the table. Returns the other half's rows and labels."""
    x = pd.read_csv(path)
    y = x.pop("label")
    Learner().fit(x[::2], y[::2]).save(directory)
    return json.loads(x[1::2].dropna().to_json(orient="records")), y[
        x[1::2].dropna().index
    ].tolist()


def predict_rows(server, rows, count, thread_count):
    """Returns the requests per second."""
    started = time.perf_counter()
    with ThreadPoolExecutor(thread_count) as pool:
        list(
            pool.map(lambda i: server.post("/predict", inputs=[rows[i % len(rows)]]), range(count))
        )
    return count / (time.perf_counter() - started)


def measure_throughput(path, directory):
    rows, _ = save_table_model(path, directory)
    with start_tfcl(directory) as server, Server("benchmarks.sklearn_server", path) as peer:
        for thread_count in (1, 16):
            rates = [
                [predict_rows(s, rows, 300, thread_count) for s in (server, peer)] for _ in range(3)
            ]
            rate, peer_rate = np.median(rates, axis=0)
            print(
                f"{thread_count} clients: {rate:.0f}/s, peer {peer_rate:.0f}/s: "
                f"{rate / peer_rate:.1f}x"
            )


def measure_kills(path, directory):
    rows, labels = save_table_model(path, directory)
    initial_count = Learner.load(directory).tasks[0]["samples"]
    index = 0
    for delay in [*np.random.default_rng(0).uniform(0.5, 2, 20), None]:
        with start_tfcl(directory) as server, ThreadPoolExecutor() as pool:
            if delay:
                pool.submit(predict_rows, server, rows, 10_000, 2)
                threading.Timer(delay, server.process.kill).start()
            with contextlib.suppress(OSError, http.client.HTTPException):
                for _ in range(1000 if delay else 1):  # The first repeats the unanswered update.
                    server.post("/learn", str(index), inputs=[rows[index]], labels=[labels[index]])
                    index += 1
    learned_count = sum(task["samples"] for task in Learner.load(directory).tasks) - initial_count
    print(f"After 20 kills: {index} updates acknowledged, {learned_count} learned")


def measure_endurance(path, directory):
    rows, labels = save_table_model(path, directory)
    samples = itertools.cycle(zip(rows, labels, strict=True))
    with start_tfcl(directory) as server:

        def learn_row(sample):
            return server.post("/learn", secrets.token_hex(), inputs=sample[:1], labels=sample[1:])

        for stage in range(1, 6):
            with ThreadPoolExecutor(1) as pool:  # A new connection, since an idle one is closed.
                durations = list(pool.map(learn_row, itertools.islice(samples, 1000)))
            predict_rows(server, rows, 20_000, 32)
            print(
                f"{stage},000 updates, {20 * stage},000 predictions: "
                f"{psutil.Process(server.process.pid).memory_info().rss / 1e6:.0f} MB, "
                f"{1e3 * np.median(durations):.0f} ms an update, "
                f"model.json {Path(directory, 'model.json').stat().st_size / 1e3:.1f} kB",
                flush=True,
            )


def measure_photo_latency(path, directory):
    paths = np.random.default_rng(0).permutation(sorted(Path(path).glob("*/*")))
    labels = [photo.parent.name for photo in paths]
    Learner().fit(paths[:40], labels[:40]).save(directory)
    contents = [b64encode(photo.read_bytes()).decode() for photo in paths]
    with start_tfcl(directory) as server, ThreadPoolExecutor(1) as pool:

        def learn_photos():
            for start in range(40, len(paths), 20):
                server.post("/learn", inputs=contents[start:][:20], labels=labels[start:][:20])

        idle = [server.post("/predict", inputs=contents[:1]) for _ in range(103)][3:]
        learning = pool.submit(learn_photos)
        busy = []
        while not learning.done():
            busy.append(server.post("/predict", inputs=contents[:1]))
        learning.result()
    for name, durations in (("Idle", idle), ("Learning", busy)):
        median, percentile = 1e3 * np.percentile(durations, [50, 99])
        print(f"{name}: {median:.0f} ms, 99th percentile {percentile:.0f} ms, of {len(durations)}")


BENCHMARKS = {
    "throughput": measure_throughput,
    "kills": measure_kills,
    "endurance": measure_endurance,
    "photos": measure_photo_latency,
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as model_directory:
        BENCHMARKS[sys.argv[1]](sys.argv[2], model_directory)
