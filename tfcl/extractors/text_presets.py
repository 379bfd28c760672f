"""Sentence encoders in the layout of sentence-transformers."""

import base64
import re
from pathlib import Path
from typing import Any

import keras
import numpy as np

from tfcl.common.quantization import quantize_to_int8
from tfcl.extractors.extractor import Extractor
from tfcl.extractors.hub import Repository, Weights, assign_block
from tfcl.layers import SentenceEncoder, SentencePieces, WordPieces
from tfcl.layers.sentence_encoder import POOLING_MODES

_BERT_MODULES = {
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "projection": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "expansion": "intermediate.dense",
    "contraction": "output.dense",
    "network_norm": "output.LayerNorm",
}
_MODULES_BY_MODEL_TYPE = {
    "bert": _BERT_MODULES,
    "xlm-roberta": _BERT_MODULES,
    "mpnet": _BERT_MODULES
    | {name: f"attention.attn.{name[0]}" for name in ("query", "key", "value")}
    | {"projection": "attention.attn.o", "attention_norm": "attention.LayerNorm"},
}
_DEFAULT_MODULES = [{"path": "", "type": "Transformer"}, {"path": "1_Pooling", "type": "Pooling"}]
_ACTIVATIONS = {"Tanh": "tanh", "ReLU": "relu", "Identity": None}
_MAX_BUCKETED_DISTANCE = 128


def load_text_preset(name: str) -> Extractor:
    """Returns an extractor from strings to unit vectors. Commas in `name` concatenate several."""
    names = [name] if Path(name).expanduser().is_dir() else name.split(",")
    repositories = list(map(Repository, names))
    texts = keras.Input((), dtype="string")
    parts = [keras.layers.UnitNormalization()(_apply_encoder(part, texts)) for part in repositories]
    features = keras.layers.UnitNormalization()(keras.layers.Concatenate()(parts))
    revision = ",".join(filter(None, (repository.revision for repository in repositories)))
    return Extractor(keras.Model(texts, features, name="pretrained"), (), revision=revision)


def _apply_encoder(repository: Repository, texts: keras.KerasTensor) -> keras.KerasTensor:
    """Rejects an unsupported model before it downloads the weights."""
    config = repository.config
    model_type = str(config.get("model_type"))
    repository.reject_unless(
        model_type in _MODULES_BY_MODEL_TYPE,
        f"model_type {model_type!r} instead of {', '.join(_MODULES_BY_MODEL_TYPE)}",
    )
    for key, expected in (("hidden_act", "gelu"), ("position_embedding_type", "absolute")):
        repository.reject_unless(config.get(key, expected) == expected, f"{key} {config.get(key)}")
    modules = repository.read_json("modules.json", _DEFAULT_MODULES)
    types = [module["type"].rpartition(".")[2] for module in modules]
    repository.reject_unless(
        re.fullmatch("Transformer Pooling( Dense| Normalize)*", " ".join(types)),
        f"the modules {', '.join(types)}",
    )
    pooling = _read_pooling(repository, modules[1]["path"])
    head = [
        _create_dense(repository, module["path"])
        if kind == "Dense"
        else keras.layers.UnitNormalization()
        for kind, module in zip(types[2:], modules[2:], strict=True)
    ]
    first_position = 0 if model_type == "bert" else 2  # fairseq reserves two.
    settings = repository.read_json("sentence_bert_config.json", {})
    window = min(
        settings.get("max_seq_length") or 512, config["max_position_embeddings"] - first_position
    )
    encoder = SentenceEncoder(
        _create_tokenizer(repository, window),
        config["vocab_size"],
        window,
        config["num_hidden_layers"],
        {
            "width": config["hidden_size"],
            "head_count": config["num_attention_heads"],
            "hidden_width": config["intermediate_size"],
            "epsilon": config.get("layer_norm_eps", 1e-12),
        },
        pooling,
        _read_prompt(repository),
        has_distance_bias=model_type == "mpnet",
    )
    _assign_weights(encoder, repository.read_weights(), model_type, first_position)
    x = encoder(texts)
    for layer, module in zip(head, modules[2:], strict=True):
        x = layer(x)
        if layer.weights:
            weights = repository.read_weights(module["path"])
            layer.set_weights(
                [weights[key].T for key in ("linear.weight", "linear.bias") if key in weights]
            )
    return x


def _read_pooling(repository: Repository, path: str) -> list[str]:
    config = repository.read_json(f"{path}/config.json")
    repository.reject_unless(config.get("include_prompt", True), "pooling without its prompt")
    prefix = "pooling_mode_"
    modes = [key.removeprefix(prefix) for key in config if key.startswith(prefix) and config[key]]
    if names := config.get("pooling_mode"):  # The layout of sentence-transformers 5.4 and later.
        aliases = {"cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens"}
        modes = [aliases.get(name, name) for name in ([names] if isinstance(names, str) else names)]
    repository.reject_unless(set(modes) <= set(POOLING_MODES), f"the pooling {', '.join(modes)}")
    return sorted(modes, key=POOLING_MODES.index) or ["mean_tokens"]


def _create_dense(repository: Repository, path: str) -> keras.Layer:
    config = repository.read_json(f"{path}/config.json")
    activation = config["activation_function"].rpartition(".")[2]
    repository.reject_unless(activation in _ACTIVATIONS, f"the activation {activation}")
    return keras.layers.Dense(config["out_features"], _ACTIVATIONS[activation], config["bias"])


def _read_prompt(repository: Repository) -> str:
    config = repository.read_json("config_sentence_transformers.json", {})
    if name := config.get("default_prompt_name"):
        return config["prompts"][name]
    # Only e5's model cards state its prompt.
    model_name = repository.name.partition("@")[0].rstrip("/").rpartition("/")[2]
    return "query: " if "e5" in re.split("[-_]", model_name.lower()) else ""


def _create_tokenizer(repository: Repository, window: int) -> keras.Layer:
    config = repository.read_json("tokenizer_config.json")

    def get_token(key: str, default: str) -> str:
        token: Any = config.get(key, default)
        return token["content"] if isinstance(token, dict) else token

    if get_token("unk_token", "[UNK]") == "<unk>" and repository.config["model_type"] != "mpnet":
        model = repository.fetch_file("sentencepiece.bpe.model").read_bytes()
        return SentencePieces(base64.b64encode(model).decode())
    vocabulary = repository.fetch_file("vocab.txt").read_text(encoding="utf-8")
    return WordPieces(
        vocabulary.removesuffix("\n").split("\n"),
        window,
        config.get("do_lower_case", True),
        start_token=get_token("cls_token", "[CLS]"),
        end_token=get_token("sep_token", "[SEP]"),
    )


def _assign_weights(
    encoder: SentenceEncoder, weights: Weights, model_type: str, first_position: int
) -> None:
    weights = {re.sub(r"^(bert|roberta|mpnet)\.", "", key): value for key, value in weights.items()}
    codes, scales = quantize_to_int8(weights["embeddings.word_embeddings.weight"], axis=1)
    encoder.token_codes.assign(codes)
    encoder.token_scales.assign(scales)
    positions = weights["embeddings.position_embeddings.weight"][first_position:][: encoder.window]
    encoder.positions.assign(
        positions + weights.get("embeddings.token_type_embeddings.weight", [0])[0]
    )
    encoder.norm.set_weights([weights[f"embeddings.LayerNorm.{key}"] for key in ("weight", "bias")])
    if encoder.distance_biases is not None:
        biases = weights["encoder.relative_attention_bias.weight"]
        encoder.distance_biases.assign(
            biases[compute_distance_buckets(encoder.window, len(biases))].T
        )
    for index, block in enumerate(encoder.blocks):
        modules = _MODULES_BY_MODEL_TYPE[model_type].items()
        assign_block(
            block, weights, {part: f"encoder.layer.{index}.{name}" for part, name in modules}
        )


def compute_distance_buckets(window: int, bucket_count: int) -> np.ndarray:
    """Returns T5's bucket of each distance from 1 − `window` to `window` − 1.

    Each direction has half of the buckets. Half of those are exact, and the others logarithmic.
    """
    distances = np.arange(1 - window, window)
    exact_count = bucket_count // 4
    ratios = np.maximum(np.abs(distances), exact_count) / exact_count
    steps = np.log2(ratios) / np.log2(_MAX_BUCKETED_DISTANCE / exact_count) * exact_count
    buckets = np.minimum(np.abs(distances), exact_count) + np.minimum(
        steps, exact_count - 1
    ).astype(int)
    return buckets + (distances > 0) * (bucket_count // 2)
