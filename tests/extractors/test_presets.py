"""Tests presets with small local checkpoints in the hub's layout, without network access."""

import base64
import io
import json
import re
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import scipy.special
import scipy.stats
import sentencepiece
import tensorflow as tf
from PIL import Image
from safetensors.numpy import load_file, save_file

from tests.checkpoints import VOCABULARY, WIDTH
from tfcl import Learner, UserError
from tfcl.cli.commands import learn, predict
from tfcl.extractors.text_presets import compute_distance_buckets
from tfcl.layers import SentencePieces, WordPieces


def test_word_pieces_lowercase_strip_accents_and_truncate():
    ids, mask = WordPieces(VOCABULARY, 6, True)(
        tf.constant(["CAFÉ\u00a0cards!", "我x", "", "lost " * 9])
    )
    words = [
        [VOCABULARY[i] for i in row[:n]]
        for row, n in zip(ids.numpy(), np.sum(mask, 1), strict=True)
    ]
    assert [" ".join(row[1:-1]) for row in words] == [
        "cafe card ##s !",
        "我 [UNK]",
        "",
        "lost lost lost lost",
    ]


def test_missing_tensorflow_text_raises_a_user_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_text", None)
    with pytest.raises(UserError, match=r"tensorflow-text.*Windows"):
        WordPieces(VOCABULARY, 6, True)


def test_word_length_limit_counts_characters_not_bytes():
    layer = WordPieces(["[UNK]", "[CLS]", "[SEP]", "こ", "##こ"], 200, True)
    _, mask = layer(tf.constant(["こ" * 100, "こ" * 101]))
    assert np.sum(mask, 1).tolist() == [102, 3]


def test_texts_are_learned_saved_and_served_as_strings(sentence_encoder, tmp_path, capsys):
    (tmp_path / "a.csv").write_text(
        'body,topic\nCafé!,food\ncafe,food\n"lost card,\nlost",bank\n', encoding="utf-8"
    )
    model_flag = f"--model_dir={tmp_path / 'model'}"
    flags = ["--label_column=topic", "--text_column=body", f"--extractor={sentence_encoder}"]
    learn.main([model_flag, f"--dataset={tmp_path / 'a.csv'}", *flags])
    capsys.readouterr()
    predict.main([model_flag, f"--inputs={tmp_path / 'a.csv'}"])
    assert [row.split(",")[1] for row in capsys.readouterr().out.split()] == [
        "label",
        "food",
        "food",
        "bank",
    ]

    learner = Learner.load(tmp_path / "model")
    texts = ["lost cards " * 9, "café", "photo.jpg"]
    served = tf.saved_model.load(tmp_path / "model/saved_model")
    expected = np.vstack([learner.predict_proba([text]) for text in texts])
    np.testing.assert_allclose(
        served.serve(tf.constant(texts))["probabilities"], expected, atol=1e-4
    )
    with pytest.raises(UserError, match="no operations on text"):
        learner.export(tmp_path / "model.onnx")


def test_local_dinov2_supports_a_custom_image_size_and_saving(image_encoder, tmp_path, digits):
    x = digits.train.x[:300] * 15  # Enough samples for XLA compilation.
    learner = Learner(extractor=image_encoder, image_size=8).fit(x, digits.train.y[:300])
    learner.save(tmp_path / "model")
    uncompiled_features = Learner.load(tmp_path / "model").transform(x[-3:])
    assert uncompiled_features.shape == (3, WIDTH)
    np.testing.assert_allclose(learner.transform(x)[-3:], uncompiled_features, atol=1e-3)


def apply_module(weights, name, x):
    """Applies a layer norm or a dense layer of a PyTorch checkpoint."""
    weight = weights[f"{name}.weight"]
    if weight.ndim == 1:
        return scipy.stats.zscore(x, axis=-1) * weight + weights[f"{name}.bias"]
    return x @ weight.T + weights[f"{name}.bias"]


def apply_attention(weights, prefix, x):
    queries, keys, values = (
        apply_module(weights, f"{prefix}.{name}", x).reshape(len(x), 2, -1)
        for name in ("query", "key", "value")
    )
    logits = np.einsum("qhd,khd->hqk", queries, keys) / np.sqrt(WIDTH / 2)
    return np.einsum("hqk,khd->qhd", scipy.special.softmax(logits, 2), values).reshape(x.shape)


def apply_gelu(x):
    return x * scipy.stats.norm.cdf(x)


def encode_tokens(directory, tokens):
    """Returns BERT's output for each token, computed naively."""
    weights = load_file(Path(directory, "model.safetensors"))
    ids = [VOCABULARY.index(token) for token in ["[CLS]", *tokens.split(), "[SEP]"]]
    x = weights["embeddings.word_embeddings.weight"][ids]
    x += weights["embeddings.position_embeddings.weight"][: len(ids)]
    x += weights["embeddings.token_type_embeddings.weight"][0]
    x = apply_module(weights, "embeddings.LayerNorm", x)
    weights = {key.removeprefix("encoder.layer.0."): value for key, value in weights.items()}
    x += apply_module(
        weights, "attention.output.dense", apply_attention(weights, "attention.self", x)
    )
    x = apply_module(weights, "attention.output.LayerNorm", x)
    hidden = apply_gelu(apply_module(weights, "intermediate.dense", x))
    return apply_module(
        weights, "output.LayerNorm", x + apply_module(weights, "output.dense", hidden)
    )


def embed_texts(directory, texts):
    return Learner(extractor=str(directory)).fit(["card", "lost"], [0, 1]).transform(texts)


def assert_same_directions(actual, expected):
    cosines = np.sum(actual * expected, axis=1) / np.linalg.norm(expected, axis=1)
    np.testing.assert_allclose(cosines / np.linalg.norm(actual, axis=1), 1, atol=1e-3)


def test_long_text_is_the_mean_of_its_equal_parts(sentence_encoder):
    parts = ["lost lost lost lost", "lost card ##s", "cafe !", ""]
    first, second, third, empty = (encode_tokens(sentence_encoder, p).mean(0) for p in parts)
    actual = embed_texts(sentence_encoder, ["Café!", "lost " * 5 + "cards", ""])
    assert_same_directions(actual, [third, first + second, empty])


def test_pooling_dense_module_and_prompt_are_applied(sentence_encoder, rng):
    directory = Path(sentence_encoder)
    (directory / "2_Dense").mkdir()
    dense = {"linear.weight": rng.normal(0, 0.1, (5, 2 * WIDTH)), "linear.bias": rng.normal(size=5)}
    save_file(dense, directory / "2_Dense/model.safetensors")
    modules = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense"}
    for name, content in {
        "modules": [{"path": path, "type": f"models.{kind}"} for path, kind in modules.items()],
        "1_Pooling/config": {"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True},
        "2_Dense/config": {"out_features": 5, "bias": True, "activation_function": "nn.Tanh"},
        "config_sentence_transformers": {"default_prompt_name": "a", "prompts": {"a": "card! "}},
    }.items():
        (directory / f"{name}.json").write_text(json.dumps(content))
    outputs = [encode_tokens(directory, f"card ! {text}") for text in ("lost", "cafe lost card")]
    pooled = np.array([[*tokens[0], *tokens.max(axis=0)] for tokens in outputs])
    expected = np.tanh(apply_module(dense, "linear", pooled))
    assert_same_directions(embed_texts(directory, ["lost", "cafe lost card"]), expected)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config", {"model_type": "t5"}, "model_type 't5'"),
        ("1_Pooling/config", {"pooling_mode_lasttoken": True}, "the pooling lasttoken"),
        ("modules", [{"path": "", "type": "models.LSTM"}], "the modules LSTM"),
    ],
)
def test_unsupported_encoder_is_rejected_before_its_weights_are_read(
    name, content, cause, sentence_encoder
):
    Path(sentence_encoder, "model.safetensors").unlink()
    Path(sentence_encoder, f"{name}.json").write_text(json.dumps(content))
    with pytest.raises(UserError, match=cause):
        embed_texts(sentence_encoder, ["card"])


def test_unreadable_texts_are_reported(sentence_encoder, caplog):
    embed_texts(sentence_encoder, ["Café", "ขอคืนเงิน", "我"])
    assert "cannot read 1 of 3 texts, such as 'ขอคืนเงิน'" in caplog.text
    assert "tokens" not in caplog.text


def test_texts_of_many_windows_are_reported(sentence_encoder, caplog):
    embed_texts(sentence_encoder, ["cafe " * 12, "cafe " * 40])
    assert "1 of 2 texts have more than 16 tokens" in caplog.text


def test_sentence_pieces_have_fairseq_ids_and_survive_saving():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["lost card", "ลืมรหัสผ่าน", "cards lost"]),
        model_writer=model,
        vocab_size=24,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    layer = SentencePieces(base64.b64encode(model.getvalue()).decode())
    layer = keras.layers.deserialize(keras.layers.serialize(layer))
    texts = ["lost  ｃard", "รหัส 我", ""]
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode(texts)
    expected = [[piece + 1 if piece else 3 for piece in row] for row in pieces]
    assert layer.tokenize(tf.constant(texts)).to_list() == expected


def test_distance_buckets_are_exact_nearby_and_logarithmic_beyond():
    buckets = compute_distance_buckets(200, 32)[199 + np.array([0, -7, -8, -12, -16, -199, 1, 199])]
    assert buckets.tolist() == [0, 7, 8, 9, 10, 15, 17, 31]


def test_photo_is_cropped_and_encoded_as_by_its_authors(image_encoder, rng):
    photo = Image.fromarray(np.uint8(rng.integers(256, size=(6, 9, 3)))).resize((90, 60))
    pixels = np.asarray(photo.resize((30, 20)))[2:18, 7:23] / 255
    weights = load_file(Path(image_encoder, "model.safetensors"))
    weights = {re.sub(r"^(encoder.layer.0|embeddings)\.", "", k): v for k, v in weights.items()}
    patches = ((pixels - 0.5) / 0.2).reshape(4, 4, 4, 4, 3)
    x = np.einsum("aibjc,dcij->abd", patches, weights["patch_embeddings.projection.weight"])
    x = x.reshape(16, -1) + weights["patch_embeddings.projection.bias"]
    x = np.vstack([weights["cls_token"][0], x]) + weights["position_embeddings"][0]
    attended = apply_attention(weights, "attention.attention", apply_module(weights, "norm1", x))
    x += weights["layer_scale1.lambda1"] * apply_module(weights, "attention.output.dense", attended)
    hidden = apply_gelu(apply_module(weights, "mlp.fc1", apply_module(weights, "norm2", x)))
    x += weights["layer_scale2.lambda1"] * apply_module(weights, "mlp.fc2", hidden)
    expected = apply_module(weights, "layernorm", x[:1])

    learner = Learner(extractor=image_encoder).fit([photo, photo.rotate(180)], [0, 1])
    assert_same_directions(learner.transform([photo]), expected)
    assert_same_directions(learner.transform(np.asarray(photo)[None]), expected)


def test_multilevel_features_start_with_the_class_token(image_encoder, rng):
    images = np.uint8(rng.integers(256, size=(4, 16, 16, 3)))
    config_path = Path(image_encoder, "preprocessor_config.json")
    config_path.write_text(config_path.read_text().replace("true", "false"))
    pooled, multilevel = (
        Learner(extractor=image_encoder, extractor_features=name)
        .fit(images, [0, 0, 1, 1])
        .transform(images)
        for name in ("pooled", "multilevel")
    )
    assert multilevel.shape == (4, 3 * WIDTH)
    np.testing.assert_allclose(multilevel[:, :WIDTH], pooled, atol=1e-4)


@pytest.mark.parametrize("kind", ["image", "text"])
def test_adapter_changes_only_attention_by_a_low_rank_and_is_stored(
    kind, image_encoder, sentence_encoder, digits, tmp_path
):
    x, y, directory = digits.train.x[:32] * 15, digits.train.y[:32] % 2, image_encoder
    if kind == "text":
        x, y, directory = ["lost card", "cafe", "card!", "cafes"], [0, 1, 0, 1], sentence_encoder
    frozen = Learner("ncm", extractor=directory).fit(x, y)
    adapted = Learner("ncm", extractor=directory, extractor_adapter="lora").fit(x, y)
    frozen_model, adapted_model = (
        part._model.preprocessor.extractor.model for part in (frozen, adapted)
    )
    pairs = zip(frozen_model.weights, adapted_model.weights, strict=True)
    changed = [old.path.split("/")[-2] for old, new in pairs if np.any(old.numpy() != new.numpy())]
    assert changed == ["query", "key_value"]

    features = adapted.transform(x)
    adapted.partial_fit(x[:2], [2, 2]).save(tmp_path / "model")
    np.testing.assert_array_equal(Learner.load(tmp_path / "model").transform(x), features)
    with pytest.raises(UserError, match="extractor was trained"):
        adapted.forget([0])
    with pytest.raises(UserError, match="extractors differ"):
        adapted.merge(frozen)
