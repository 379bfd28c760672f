"""Small random checkpoints in the hub's layout, so that presets are tested without a network."""

import json

import numpy as np
from safetensors.numpy import save_file

WIDTH = 8
VOCABULARY = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    "cafe",
    "card",
    "##s",
    "!",
    "我",
    "lost",
]
SIZE_CONFIG = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2}


def write_checkpoint(directory, layer_shapes, other_shapes, **files):
    """Writes random weights and JSON `files` to `directory`, and returns it as a string.

    `layer_shapes` maps each layer with a weight and a bias to the weight's shape: (outputs, inputs)
    for a dense layer, or (width,) for a normalization. `other_shapes` has all other weights.
    """
    shapes = dict(other_shapes)
    for name, shape in layer_shapes.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    rng = np.random.default_rng(0)
    (directory / "1_Pooling").mkdir(parents=True)
    save_file(
        {k: np.float32(rng.normal(size=s)) for k, s in shapes.items()},
        directory / "model.safetensors",
    )
    for name, content in files.items():
        (directory / f"{name}.json").write_text(json.dumps(content))
    return str(directory)


def write_sentence_encoder(tmp_path):
    dense = "attention.self.query attention.self.key attention.self.value attention.output.dense"
    layer_shapes = {
        f"encoder.layer.0.{n}": (WIDTH, WIDTH)
        for n in f"{dense} intermediate.dense output.dense".split()
    }
    layer_shapes |= {f"encoder.layer.0.{n}output.LayerNorm": (WIDTH,) for n in ("", "attention.")}
    layer_shapes |= {"embeddings.LayerNorm": (WIDTH,), "pooler.dense": (WIDTH, WIDTH)}
    embedding_row_counts = {"word": len(VOCABULARY), "position": 16, "token_type": 2}
    directory = write_checkpoint(
        tmp_path / "encoder",
        layer_shapes,
        {
            f"embeddings.{name}_embeddings.weight": (row_count, WIDTH)
            for name, row_count in embedding_row_counts.items()
        },
        config=SIZE_CONFIG
        | {
            "model_type": "bert",
            "vocab_size": len(VOCABULARY),
            "intermediate_size": WIDTH,
            "max_position_embeddings": 16,
            "type_vocab_size": 2,
        },
        sentence_bert_config={"max_seq_length": 8},
        tokenizer_config={"do_lower_case": True},
        **{"1_Pooling/config": {"pooling_mode_cls_token": False}},
    )
    (tmp_path / "encoder/vocab.txt").write_text("\n".join(VOCABULARY) + "\n", encoding="utf-8")
    return directory


def write_image_encoder(tmp_path):
    block = "encoder.layer.0"
    dense = [f"attention.attention.{n}" for n in ("query", "key", "value")] + [
        "attention.output.dense",
        "mlp.fc1",
        "mlp.fc2",
    ]
    layer_shapes = {f"{block}.{name}": (WIDTH, WIDTH) for name in dense}
    layer_shapes |= dict.fromkeys((f"{block}.norm1", f"{block}.norm2", "layernorm"), (WIDTH,))
    layer_shapes["embeddings.patch_embeddings.projection"] = (WIDTH, 3, 4, 4)
    other_shapes = {f"{block}.layer_scale{n}.lambda1": (WIDTH,) for n in (1, 2)}
    other_shapes |= {"embeddings.cls_token": (1, 1, WIDTH), "embeddings.mask_token": (1, WIDTH)}
    other_shapes["embeddings.position_embeddings"] = (1, 17, WIDTH)
    config = {
        "model_type": "dinov2",
        "image_size": 16,
        "patch_size": 4,
        "mlp_ratio": 1,
        "layerscale_value": 1.0,
    }
    config |= {"use_swiglu_ffn": False, "hidden_dropout_prob": 0.0, "drop_path_rate": 0.0}
    processor = {"image_mean": [0.5] * 3, "image_std": [0.2] * 3, "size": 20, "resample": 3}
    processor |= {"do_center_crop": True, "crop_size": 16}
    return write_checkpoint(
        tmp_path / "dino",
        layer_shapes,
        other_shapes,
        config=SIZE_CONFIG | config,
        preprocessor_config=processor,
    )
