"""Times feature extraction against each model's reference library, on the same float32 weights.

python -m benchmarks.backbones [resnet18 dinov2 text]

Needs timm, transformers and sentence-transformers. Both sides read the same JPEG files.
"""

import functools
import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks import RNG, measure_seconds
from tfcl.data.conversion import convert_samples
from tfcl.data.readers.sources import load_dataset, resolve_data_directory
from tfcl.extractors.image_presets import load_image_preset
from tfcl.extractors.options import PHOTO_BACKBONE, TEXT_ENCODER
from tfcl.extractors.text_presets import load_text_preset

WORDS = (
    "my card café payment déjà was declined, why? Zürich transfer hasn't arrived $5.99 我的 naïve"
)


def compare_extractors(name, samples, extractor, run_peer):
    """Prints both throughputs, and the minimum cosine between the two embeddings of a sample."""
    calls = (lambda: samples.compute_features(extractor), run_peer)
    features, peer_features = (call() for call in calls)
    norm_products = np.linalg.norm(features, axis=1) * np.linalg.norm(peer_features, axis=1)
    cosines = (features * peer_features).sum(1) / norm_products
    rate, peer_rate = (len(samples) / measure_seconds(call) for call in calls)
    print(
        f"{name}: {rate:.1f} per second, peer {peer_rate:.1f}: {rate / peer_rate:.2f}x; "
        f"minimum cosine {cosines.min():.5f}"
    )


def compare_image_preset(preset, run_peer_batch, image_count):
    images = load_dataset("cifar100", resolve_data_directory(None)).test.x.values[:image_count]
    with tempfile.TemporaryDirectory() as directory:
        for index, image in enumerate(images):
            Image.fromarray(image).resize((400, 300)).save(Path(directory, f"{index}.jpg"))
        paths = sorted(Path(directory).iterdir())

        @torch.inference_mode()
        def run_peer():
            batches = itertools.batched(map(Image.open, paths), 16, strict=False)
            return torch.cat([run_peer_batch(list(batch)) for batch in batches]).numpy()

        compare_extractors(
            preset, convert_samples(paths), load_image_preset(preset, None, 3), run_peer
        )


def benchmark_resnet18():
    import timm

    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    network = network.to(memory_format=torch.channels_last)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    compare_image_preset(
        "hf://timm/resnet18.a1_in1k", lambda x: network(torch.stack(list(map(transform, x)))), 96
    )


def benchmark_dinov2():
    from transformers import AutoImageProcessor, AutoModel

    network = AutoModel.from_pretrained(PHOTO_BACKBONE.removeprefix("hf://"))
    processor = AutoImageProcessor.from_pretrained(PHOTO_BACKBONE.removeprefix("hf://"))
    compare_image_preset(
        PHOTO_BACKBONE, lambda x: network(**processor(x, return_tensors="pt")).pooler_output, 256
    )


def benchmark_text():
    from sentence_transformers import SentenceTransformer

    texts = [" ".join(RNG.choice(WORDS.split(), RNG.integers(2, 20))) for _ in range(700)]
    texts += ["", "İstanbul… “straße” 😀\u200b", "word " * 120]
    for name in TEXT_ENCODER.split(","):
        peer = SentenceTransformer(name.removeprefix("hf://"), model_kwargs={"dtype": "float32"})
        run_peer = functools.partial(peer.encode, texts)
        compare_extractors(name, convert_samples(texts), load_text_preset(name), run_peer)


BENCHMARKS = {"resnet18": benchmark_resnet18, "dinov2": benchmark_dinov2, "text": benchmark_text}

if __name__ == "__main__":
    for name in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[name]()
